; Queues a batch (see submitter.py for its layout) and returns how many steps were queued. It stops
; at the first that the driver refuses, and at a null function.

%Batch = type { ptr, i64, i64, i64, i64, i64, i64, i64 }
%Launch = type { ptr, [7 x i32], i32 }
%Mailbox = type { [8 x i64], [8 x i64], ptr, ptr, i64 }

declare i32 @cuCtxSetCurrent(ptr)
declare i32 @cuMemcpyHtoDAsync_v2(i64, i64, i64, ptr)
declare i32 @cuMemcpyDtoHAsync_v2(i64, i64, i64, ptr)
declare i32 @cuLaunchKernel(ptr, i32, i32, i32, i32, i32, i32, i32, ptr, ptr, ptr)
declare i32 @sem_wait(ptr)
declare i32 @sem_post(ptr)

define internal i64 @word(ptr %batch, i64 %index) {
  %at = getelementptr i64, ptr %batch, i64 %index
  %value = load i64, ptr %at
  ret i64 %value
}

define internal i32 @extent(ptr %launch, i64 %index) {
  %at = getelementptr %Launch, ptr %launch, i64 0, i32 1, i64 %index
  %value = load i32, ptr %at
  ret i32 %value
}

; Returns the address of the next launch, or null if this one was not queued.
define internal ptr @launch_one(ptr %launch, ptr %stream) {
entry:
  %function = load ptr, ptr %launch
  %count.at = getelementptr %Launch, ptr %launch, i64 0, i32 2
  %count = load i32, ptr %count.at
  %slots = getelementptr %Launch, ptr %launch, i64 1
  %room = add i32 %count, 1
  %table = alloca ptr, i32 %room
  %declined = icmp eq ptr %function, null
  br i1 %declined, label %refused, label %point
point:
  %i = phi i32 [ 0, %entry ], [ %next, %point ]
  %slot = getelementptr i64, ptr %slots, i32 %i
  %cell = getelementptr ptr, ptr %table, i32 %i
  store ptr %slot, ptr %cell
  %next = add i32 %i, 1
  %more = icmp ult i32 %i, %count
  br i1 %more, label %point, label %call
call:
  %gx = call i32 @extent(ptr %launch, i64 0)
  %gy = call i32 @extent(ptr %launch, i64 1)
  %gz = call i32 @extent(ptr %launch, i64 2)
  %bx = call i32 @extent(ptr %launch, i64 3)
  %by = call i32 @extent(ptr %launch, i64 4)
  %bz = call i32 @extent(ptr %launch, i64 5)
  %shared = call i32 @extent(ptr %launch, i64 6)
  %result = call i32 @cuLaunchKernel(ptr %function, i32 %gx, i32 %gy, i32 %gz, i32 %bx, i32 %by,
                                     i32 %bz, i32 %shared, ptr %stream, ptr %table, ptr null)
  %ok = icmp eq i32 %result, 0
  br i1 %ok, label %queued, label %refused
queued:
  ret ptr %slot
refused:
  ret ptr null
}

define i64 @submit(ptr %batch) {
entry:
  %stream = load ptr, ptr %batch
  %up.target = call i64 @word(ptr %batch, i64 1)
  %up.source = call i64 @word(ptr %batch, i64 2)
  %up.nbytes = call i64 @word(ptr %batch, i64 3)
  %down.target = call i64 @word(ptr %batch, i64 4)
  %down.source = call i64 @word(ptr %batch, i64 5)
  %down.nbytes = call i64 @word(ptr %batch, i64 6)
  %launches = call i64 @word(ptr %batch, i64 7)
  %first = getelementptr %Batch, ptr %batch, i64 1
  %up = call i32 @cuMemcpyHtoDAsync_v2(i64 %up.target, i64 %up.source, i64 %up.nbytes, ptr %stream)
  %up.ok = icmp eq i32 %up, 0
  br i1 %up.ok, label %loop, label %nothing
loop:
  %done = phi i64 [ 1, %entry ], [ %done.next, %launch ]
  %at = phi ptr [ %first, %entry ], [ %at.next, %launch ]
  %done.next = add i64 %done, 1
  %more = icmp ule i64 %done, %launches
  br i1 %more, label %launch, label %results
launch:
  %at.next = call ptr @launch_one(ptr %at, ptr %stream)
  %refused = icmp eq ptr %at.next, null
  br i1 %refused, label %some, label %loop
results:
  %none = icmp eq i64 %down.nbytes, 0
  br i1 %none, label %all, label %download
download:
  %down = call i32 @cuMemcpyDtoHAsync_v2(i64 %down.target, i64 %down.source, i64 %down.nbytes,
                                         ptr %stream)
  %down.ok = icmp eq i32 %down, 0
  br i1 %down.ok, label %all, label %some
nothing:
  ret i64 0
some:
  ret i64 %done
all:
  ret i64 %done.next
}

; The thread: waits for the first semaphore, submits, and posts the second.
define ptr @serve(ptr %mailbox) {
entry:
  %finished = getelementptr %Mailbox, ptr %mailbox, i64 0, i32 1
  %context.at = getelementptr %Mailbox, ptr %mailbox, i64 0, i32 2
  %batch.at = getelementptr %Mailbox, ptr %mailbox, i64 0, i32 3
  %done.at = getelementptr %Mailbox, ptr %mailbox, i64 0, i32 4
  %context = load ptr, ptr %context.at
  ; Should this fail, so does each batch's first step, and Python then finds out why.
  call i32 @cuCtxSetCurrent(ptr %context)
  br label %wait
wait:
  %waited = call i32 @sem_wait(ptr %mailbox)
  %interrupted = icmp ne i32 %waited, 0
  br i1 %interrupted, label %wait, label %work
work:
  %batch = load ptr, ptr %batch.at
  %done = call i64 @submit(ptr %batch)
  store i64 %done, ptr %done.at
  call i32 @sem_post(ptr %finished)
  br label %wait
}
