; Queues a run of records on a stream (see submitter.py for their layout). Returns the driver's
; first error, or 0.

%Record = type { i64, [7 x i32], i32 }
%Order = type { ptr, ptr, ptr, i64 }
%Mailbox = type { [8 x i64], [8 x i64], %Order, i32 }

declare i32 @cuCtxSetCurrent(ptr)
declare i32 @cuMemcpyHtoDAsync_v2(i64, i64, i64, ptr)
declare i32 @cuMemcpyDtoHAsync_v2(i64, i64, i64, ptr)
declare i32 @cuLaunchKernel(i64, i32, i32, i32, i32, i32, i32, i32, ptr, ptr, ptr)
declare i32 @cuLaunchHostFunc(ptr, ptr, ptr)
declare i32 @eventfd_write(i32, i64)
declare i32 @sem_wait(ptr)
declare i32 @sem_post(ptr)

define internal i64 @slot(ptr %slots, i64 %index) {
  %at = getelementptr i64, ptr %slots, i64 %index
  %value = load i64, ptr %at
  ret i64 %value
}

define internal i32 @extent(ptr %record, i64 %index) {
  %at = getelementptr %Record, ptr %record, i64 0, i32 1, i64 %index
  %value = load i32, ptr %at
  ret i32 %value
}

define internal i32 @queue_one(ptr %record, ptr %slots, i32 %count, ptr %stream) {
entry:
  %what = load i64, ptr %record
  %room = add i32 %count, 1
  %table = alloca ptr, i32 %room
  %is.copy = icmp ule i64 %what, 1
  br i1 %is.copy, label %copy, label %point
copy:
  %target = call i64 @slot(ptr %slots, i64 0)
  %source = call i64 @slot(ptr %slots, i64 1)
  %nbytes = call i64 @slot(ptr %slots, i64 2)
  %is.upload = icmp eq i64 %what, 0
  %memcpy = select i1 %is.upload, ptr @cuMemcpyHtoDAsync_v2, ptr @cuMemcpyDtoHAsync_v2
  %copied = call i32 %memcpy(i64 %target, i64 %source, i64 %nbytes, ptr %stream)
  ret i32 %copied
point:
  %i = phi i32 [ 0, %entry ], [ %next, %point ]
  %parameter = getelementptr i64, ptr %slots, i32 %i
  %cell = getelementptr ptr, ptr %table, i32 %i
  store ptr %parameter, ptr %cell
  %next = add i32 %i, 1
  %more = icmp ult i32 %i, %count
  br i1 %more, label %point, label %launch
launch:
  %gx = call i32 @extent(ptr %record, i64 0)
  %gy = call i32 @extent(ptr %record, i64 1)
  %gz = call i32 @extent(ptr %record, i64 2)
  %bx = call i32 @extent(ptr %record, i64 3)
  %by = call i32 @extent(ptr %record, i64 4)
  %bz = call i32 @extent(ptr %record, i64 5)
  %shared = call i32 @extent(ptr %record, i64 6)
  %launched = call i32 @cuLaunchKernel(i64 %what, i32 %gx, i32 %gy, i32 %gz, i32 %bx, i32 %by,
                                       i32 %bz, i32 %shared, ptr %stream, ptr %table, ptr null)
  ret i32 %launched
}

define i32 @submit(ptr %context, ptr %stream, ptr %records, i64 %nbytes) {
entry:
  %end = getelementptr i8, ptr %records, i64 %nbytes
  %attached = call i32 @cuCtxSetCurrent(ptr %context)
  br label %loop
loop:
  %result = phi i32 [ %attached, %entry ], [ %queued, %one ]
  %record = phi ptr [ %records, %entry ], [ %following, %one ]
  %ok = icmp eq i32 %result, 0
  %left = icmp ult ptr %record, %end
  %go = and i1 %ok, %left
  br i1 %go, label %one, label %done
one:
  %count.at = getelementptr %Record, ptr %record, i64 0, i32 2
  %count = load i32, ptr %count.at
  %slots = getelementptr %Record, ptr %record, i64 1
  %following = getelementptr i64, ptr %slots, i32 %count
  %queued = call i32 @queue_one(ptr %record, ptr %slots, i32 %count, ptr %stream)
  br label %loop
done:
  ret i32 %result
}

; The thread: waits for the first semaphore, submits, and posts the second.
define ptr @serve(ptr %mailbox) {
entry:
  %finished = getelementptr %Mailbox, ptr %mailbox, i64 0, i32 1
  %order.at = getelementptr %Mailbox, ptr %mailbox, i64 0, i32 2
  %result.at = getelementptr %Mailbox, ptr %mailbox, i64 0, i32 3
  br label %wait
wait:
  %waited = call i32 @sem_wait(ptr %mailbox)
  %interrupted = icmp ne i32 %waited, 0
  br i1 %interrupted, label %wait, label %work
work:
  %order = load %Order, ptr %order.at
  %context = extractvalue %Order %order, 0
  %stream = extractvalue %Order %order, 1
  %records = extractvalue %Order %order, 2
  %nbytes = extractvalue %Order %order, 3
  %result = call i32 @submit(ptr %context, ptr %stream, ptr %records, i64 %nbytes)
  store i32 %result, ptr %result.at
  call i32 @sem_post(ptr %finished)
  br label %wait
}

; Makes a stream add 1 to an eventfd. A host function in Python could deadlock on the GIL.
define i32 @ring(ptr %context, ptr %stream, ptr %eventfd) {
  call i32 @cuCtxSetCurrent(ptr %context)
  %queued = call i32 @cuLaunchHostFunc(ptr %stream, ptr @add_one, ptr %eventfd)
  ret i32 %queued
}

define internal void @add_one(ptr %eventfd) {
  %number = ptrtoint ptr %eventfd to i32
  call i32 @eventfd_write(i32 %number, i64 1)
  ret void
}
