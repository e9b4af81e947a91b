/* Graphs that are one chain of copies, fills and launches. */

#include "state.h"

/* An executable graph is one too, with its own copy of the steps. */
typedef struct CUgraph_st {
    Object object;
    Card *card;
    Work *first, *last;
} Graph;

static Work duplicate(const Work *work) {
    Work copy = *work;
    copy.owned = work->owned ? strdup(work->owned) : NULL;
    copy.next = NULL;
    return copy;
}

static CUgraphNode append(Graph *graph, Work work) {
    Work *added = malloc(sizeof *added);
    *added = work;
    *(graph->last ? &graph->last->next : &graph->first) = added;
    return (CUgraphNode)(graph->last = added);
}

static CUresult check_chain(Graph *graph, const CUgraphNode *after, size_t count) {
    TRY(check_handle(graph, GRAPH));
    if (graph->last ? count != 1 || (Work *)after[0] != graph->last : count != 0)
        return refuse(CUDA_ERROR_NOT_SUPPORTED, "the stand-in lacks graphs that are not chains");
    if (graph->card && graph->card != current())
        return refuse(CUDA_ERROR_NOT_SUPPORTED, "the stand-in lacks graphs of several cards");
    graph->card = current();
    return CUDA_SUCCESS;
}

static CUresult destroy(Graph *graph, Kind kind) {
    TRY(check_handle(graph, kind));
    note("\"graph\": %zu", (size_t)graph);
    graph->object.kind = DESTROYED;
    for (Work *work; (work = graph->first); free(work)) {
        graph->first = work->next;
        free(work->owned);
    }
    return CUDA_SUCCESS;
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) {
    ENTER(INIT);
    *graph = new_object(GRAPH, sizeof **graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphAddMemcpyNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                              size_t count, const CUDA_MEMCPY3D *copy, CUcontext context) {
    ENTER(CONTEXT);
    Work work;
    TRY(check_chain(graph, after, count));
    if (copy->Height != 1 || copy->Depth != 1 || copy->srcMemoryType != CU_MEMORYTYPE_UNIFIED ||
        copy->dstMemoryType != CU_MEMORYTYPE_UNIFIED)
        return refuse(CUDA_ERROR_NOT_SUPPORTED, "the stand-in copies one row, by unified address");
    if (!copy->WidthInBytes)
        return refuse(CUDA_ERROR_INVALID_VALUE, "a node that copies nothing");
    TRY(prepare_copy(&work, copy->dstDevice, copy->srcDevice, copy->WidthInBytes));
    *node = append(graph, work);
    return CUDA_SUCCESS;
}

CUresult cuGraphAddMemsetNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                              size_t count, const CUDA_MEMSET_NODE_PARAMS *fill,
                              CUcontext context) {
    ENTER(CONTEXT);
    Work work;
    TRY(check_chain(graph, after, count));
    if (fill->height != 1)
        return refuse(CUDA_ERROR_NOT_SUPPORTED, "the stand-in fills one row");
    if (!fill->width)
        return refuse(CUDA_ERROR_INVALID_VALUE, "a node that fills nothing");
    TRY(prepare_fill(&work, fill->dst, fill->value, fill->elementSize, fill->width));
    *node = append(graph, work);
    return CUDA_SUCCESS;
}

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                              size_t count, const CUDA_KERNEL_NODE_PARAMS *launch) {
    ENTER(CONTEXT);
    Work work;
    CUlaunchConfig config = {launch->gridDimX,  launch->gridDimY,  launch->gridDimZ,
                             launch->blockDimX, launch->blockDimY, launch->blockDimZ,
                             launch->sharedMemBytes};
    TRY(check_chain(graph, after, count));
    TRY(prepare_launch(&work, &config, launch->func, launch->kernelParams, launch->extra));
    *node = append(graph, work);
    return CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeSetAttribute(CUgraphNode node, CUkernelNodeAttrID attribute,
                                       const CUkernelNodeAttrValue *value) {
    ENTER(CONTEXT);
    if (attribute != CU_LAUNCH_ATTRIBUTE_COOPERATIVE)
        return refuse(CUDA_ERROR_NOT_SUPPORTED, "the stand-in lacks attribute %d", attribute);
    ((Work *)node)->cooperative = value->cooperative;
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph,
                                     unsigned long long flags) {
    ENTER(CONTEXT);
    TRY(check_handle(graph, GRAPH));
    Graph *made = new_object(EXECUTABLE, sizeof *made);
    made->card = graph->card ?: current();
    for (Work *work = graph->first; work; work = work->next)
        append(made, duplicate(work));
    note("\"graph\": %zu", (size_t)made);
    *executable = (CUgraphExec)made;
    return CUDA_SUCCESS;
}

static CUresult check_target(Graph *graph, CUstream *stream) {
    TRY(check_handle(graph, EXECUTABLE));
    if (graph->card != current())
        return refuse(CUDA_ERROR_INVALID_VALUE, "the graph is card %d's", graph->card->index);
    return own_stream(stream);
}

CUresult cuGraphUpload(CUgraphExec executable, CUstream stream) {
    ENTER(CONTEXT);
    return check_target((Graph *)executable, &stream);
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    ENTER(CONTEXT);
    Graph *graph = (Graph *)executable;
    TRY(check_target(graph, &stream));
    note("\"stream\": %zu, \"graph\": %zu", name_of(stream), (size_t)graph);
    for (Work *work = graph->first; work; work = work->next)
        enqueue(stream, duplicate(work));
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    ENTER(INIT);
    return destroy(graph, GRAPH);
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    ENTER(INIT);
    return destroy((Graph *)executable, EXECUTABLE);
}
