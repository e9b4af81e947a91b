/* Streams and events, and the engine: the one thread that does every stream's work.
 *
 * A stream counts the steps that it has been given and those that it has finished. All order
 * between streams is a step that waits until another stream's count has reached some number.
 */

#include "state.h"

#include <signal.h>
#include <time.h>

struct CUstream_st {
    Object object;
    Card *card;
    unsigned flags;
    int priority;
    Work *first, *last;
    uint64_t queued, finished;
    CUstream next_busy;
};

struct CUevent_st {
    Object object;
    Card *card;
    unsigned flags;
    CUstream stream; /* Its latest record is step `count` of this stream. */
    uint64_t count;
    double milliseconds;
};

static pthread_cond_t work_came = PTHREAD_COND_INITIALIZER, work_ended = PTHREAD_COND_INITIALIZER;
/* The streams that have unfinished steps. */
static CUstream busy;
static __thread CUstream per_thread_streams[MOST_CARDS];

static bool is_ready(const Work *work) {
    if (work->action == WAIT)
        return work->stream->finished >= work->count;
    if (work->action == WAIT_VALUE)
        return (int32_t)(__atomic_load_n((uint32_t *)work->source, __ATOMIC_ACQUIRE) -
                         work->value) >= 0;
    return true;
}

static void write_fill(const Work *work) {
    if (work->nbytes)
        memcpy(work->target, &work->value, work->width);
    for (size_t done = work->width; done < work->nbytes; done *= 2)
        memcpy(work->target + done, work->target,
               done < work->nbytes - done ? done : work->nbytes - done);
}

static void note_launch(const char *call, CUstream stream, const Work *work) {
    note_as(call, stream->card, "\"stream\": %zu, \"cooperative\": %s, %s", name_of(stream),
            work->cooperative ? "true" : "false", work->owned);
}

static void perform(CUstream stream, const Work *work) {
    if (work->action == LAUNCH)
        note_launch("ran", stream, work);
    if (work->action == RECORD && work->event->stream == stream) {
        struct timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        work->event->milliseconds = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    }
    pthread_mutex_unlock(&mutex);
    if (work->action == COPY)
        memmove(work->target, work->source, work->nbytes);
    if (work->action == FILL)
        write_fill(work);
    if (work->action == HOST_FUNCTION)
        work->function(work->argument);
    pthread_mutex_lock(&mutex);
}

/* Does the stream's next step, if it can be done. After a fault, steps are only dropped. */
static bool advance(CUstream stream) {
    Work *work = stream->first;
    if (!stream->card->fault) {
        if (!is_ready(work))
            return false;
        perform(stream, work);
    }
    stream->finished++;
    if (!(stream->first = work->next)) {
        CUstream *link = &busy;
        while (*link != stream)
            link = &(*link)->next_busy;
        *link = stream->next_busy;
    }
    free(work->owned);
    free(work);
    pthread_cond_broadcast(&work_ended);
    return true;
}

/* The stream that became busy last goes first, so that a missing wait tends to show. */
static void *run_engine(void *unused) {
    for (pthread_mutex_lock(&mutex);;) {
        CUstream stream = busy;
        while (stream && !advance(stream))
            stream = stream->next_busy;
        if (stream)
            continue;
        if (!busy) {
            pthread_cond_wait(&work_came, &mutex);
            continue;
        }
        /* Nothing announces a write to a word that a stream waits for, so look again soon. */
        struct timespec soon;
        clock_gettime(CLOCK_REALTIME, &soon);
        long nanoseconds = soon.tv_nsec + 500000;
        soon = (struct timespec){soon.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
        pthread_cond_timedwait(&work_came, &mutex, &soon);
    }
    return NULL;
}

void start_engine(void) {
    pthread_t engine;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* Signals are for the program's own threads. */
    if (pthread_create(&engine, NULL, run_engine, NULL))
        abort();
    pthread_detach(engine);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

CUresult stand_in_fault(CUdevice device, CUresult fault) {
    ENTER(INIT);
    TRY(check_device(device));
    cards[device].fault = fault;
    pthread_cond_signal(&work_came);
    return CUDA_SUCCESS;
}

static void append(CUstream stream, Work work) {
    Work *added = malloc(sizeof *added);
    *added = work;
    added->next = NULL;
    if (stream->first) {
        stream->last->next = added;
    } else {
        stream->first = added;
        stream->next_busy = busy;
        busy = stream;
    }
    stream->last = added;
    stream->queued++;
    pthread_cond_signal(&work_came);
}

static bool is_legacy(CUstream stream) { return stream == stream->card->legacy_stream; }

/* The legacy default stream and its card's blocking streams wait for each other. */
static bool take_turns(CUstream one, CUstream other) {
    return one->card == other->card && is_legacy(one) != is_legacy(other) &&
           !((one->flags | other->flags) & CU_STREAM_NON_BLOCKING);
}

static void wait_for_turn(CUstream stream) {
    for (CUstream other = busy; other; other = other->next_busy)
        if (take_turns(stream, other))
            append(stream, (Work){WAIT, .stream = other, .count = other->queued});
}

void enqueue(CUstream stream, Work work) {
    if (work.action == LAUNCH)
        note_launch("launch", stream, &work);
    wait_for_turn(stream);
    append(stream, work);
}

static CUresult wait_until(CUstream stream, uint64_t count) {
    while (stream->finished < count)
        pthread_cond_wait(&work_ended, &mutex);
    return stream->card->fault;
}

CUresult finish_stream(CUstream stream) { return wait_until(stream, stream->queued); }

CUresult finish_card(Card *card) {
    CUstream last = new_stream(card, CU_STREAM_NON_BLOCKING, 0);
    for (CUstream other = busy; other; other = other->next_busy)
        if (other->card == card)
            append(last, (Work){WAIT, .stream = other, .count = other->queued});
    return finish_stream(last);
}

CUstream new_stream(Card *card, unsigned flags, int priority) {
    CUstream stream = new_object(STREAM, sizeof *stream);
    stream->card = card;
    stream->flags = flags;
    stream->priority = priority > 0 ? 0 : priority < -5 ? -5 : priority;
    return stream;
}

size_t name_of(CUstream stream) { return (size_t)(is_legacy(stream) ? CU_STREAM_LEGACY : stream); }

/* Like `own_stream`, for the calls that only ask about a stream, and so may be given any card's. */
static CUresult any_stream(CUstream *stream) {
    if (*stream > CU_STREAM_PER_THREAD)
        return check_handle(*stream, STREAM);
    if (!current())
        return refuse(CUDA_ERROR_INVALID_CONTEXT, "no context is current");
    CUstream *own = &per_thread_streams[current()->index];
    if (*stream == CU_STREAM_PER_THREAD)
        *stream = *own = *own ?: new_stream(current(), CU_STREAM_DEFAULT, 0);
    else
        *stream = current()->legacy_stream;
    return CUDA_SUCCESS;
}

CUresult own_stream(CUstream *stream) {
    TRY(any_stream(stream));
    if ((*stream)->card != current())
        return refuse(CUDA_ERROR_INVALID_HANDLE, "the stream is card %d's", (*stream)->card->index);
    return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
    ENTER(CONTEXT);
    *stream = new_stream(current(), flags, priority);
    note("\"stream\": %zu, \"blocking\": %s, \"priority\": %d", name_of(*stream),
         flags & CU_STREAM_NON_BLOCKING ? "false" : "true", priority);
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    return cuStreamCreateWithPriority(stream, flags, 0);
}

/* Its queued work still runs. */
CUresult cuStreamDestroy(CUstream stream) {
    ENTER(INIT);
    TRY(check_handle(stream > CU_STREAM_PER_THREAD ? stream : NULL, STREAM));
    note("\"stream\": %zu", name_of(stream));
    stream->object.kind = DESTROYED;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetFlags(CUstream stream, unsigned *flags) {
    ENTER(INIT);
    TRY(any_stream(&stream));
    *flags = stream->flags;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetPriority(CUstream stream, int *priority) {
    ENTER(INIT);
    TRY(any_stream(&stream));
    *priority = stream->priority;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
    ENTER(INIT);
    TRY(any_stream(&stream));
    *context = stream->card;
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    ENTER(CONTEXT);
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
    return any_stream(&stream);
}

/* The legacy default stream counts as busy while a blocking stream is. */
CUresult cuStreamQuery(CUstream stream) {
    ENTER(CONTEXT);
    TRY(any_stream(&stream));
    TRY(stream->card->fault);
    for (CUstream other = busy; other; other = other->next_busy)
        if (other == stream || (is_legacy(stream) && take_turns(stream, other)))
            return CUDA_ERROR_NOT_READY;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    ENTER(CONTEXT);
    TRY(any_stream(&stream));
    note("\"stream\": %zu", name_of(stream));
    if (is_legacy(stream))
        wait_for_turn(stream);
    return finish_stream(stream);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    ENTER(CONTEXT);
    TRY(own_stream(&stream));
    TRY(check_handle(event, EVENT));
    note("\"stream\": %zu, \"event\": %zu", name_of(stream), (size_t)event);
    if (event->stream)
        enqueue(stream, (Work){WAIT, .stream = event->stream, .count = event->count});
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                             unsigned flags) {
    ENTER(CONTEXT);
    Work work = {WAIT_VALUE, .value = value};
    TRY(own_stream(&stream));
    TRY(reach(&work.source, address, sizeof value));
    if (flags != CU_STREAM_WAIT_VALUE_GEQ)
        return refuse(CUDA_ERROR_NOT_SUPPORTED, "the stand-in lacks this comparison");
    note("\"stream\": %zu, \"address\": %llu, \"value\": %u", name_of(stream), address, value);
    enqueue(stream, work);
    return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
    ENTER(CONTEXT);
    TRY(own_stream(&stream));
    note("\"stream\": %zu", name_of(stream));
    enqueue(stream, (Work){HOST_FUNCTION, .function = function, .argument = argument});
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    ENTER(CONTEXT);
    *event = new_object(EVENT, sizeof **event);
    (*event)->card = current();
    (*event)->flags = flags;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    ENTER(INIT);
    TRY(check_handle(event, EVENT));
    event->object.kind = DESTROYED;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER(CONTEXT);
    TRY(own_stream(&stream));
    TRY(check_handle(event, EVENT));
    if (event->card != stream->card)
        return refuse(CUDA_ERROR_INVALID_HANDLE, "the event is card %d's", event->card->index);
    note("\"stream\": %zu, \"event\": %zu", name_of(stream), (size_t)event);
    enqueue(stream, (Work){RECORD, .event = event});
    event->stream = stream;
    event->count = stream->queued;
    return CUDA_SUCCESS;
}

static CUresult query(CUevent event) {
    TRY(check_handle(event, EVENT));
    TRY(event->card->fault);
    bool pending = event->stream && event->stream->finished < event->count;
    return pending ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    ENTER(CONTEXT);
    return query(event);
}

CUresult cuEventSynchronize(CUevent event) {
    ENTER(CONTEXT);
    TRY(check_handle(event, EVENT));
    note("\"event\": %zu", (size_t)event);
    return event->stream ? wait_until(event->stream, event->count) : CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    ENTER(CONTEXT);
    TRY(query(start));
    TRY(query(end));
    if (!start->stream || !end->stream || (start->flags | end->flags) & CU_EVENT_DISABLE_TIMING ||
        start->card != end->card)
        return refuse(CUDA_ERROR_INVALID_HANDLE, "these are not timed records on one card");
    *milliseconds = end->milliseconds - start->milliseconds;
    return CUDA_SUCCESS;
}
