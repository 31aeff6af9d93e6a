from .._runtime.edges cimport Edges
from .._runtime.histograms cimport NodeCounters
from .._runtime.limiter cimport Limiter
from .._runtime.resources cimport LoopResources
from .._transport.link cimport Link
from .._transport.sockets.poller cimport Poller
from .._transport.sockets.write_scheduler cimport WriteScheduler
from .backlog cimport Backlog
from .result_cache cimport ResultCache


cdef class PartitionContext:
    cdef object __weakref__
    cdef public LoopResources resources
    cdef public Link link
    cdef public Edges edges
    cdef public Backlog backlog
    cdef public ResultCache cache
    cdef public object port, caller_port, owner, graph, rank, record, number, forked, via, held_values
    cdef public bint has_single_node, may_be_retried, dropped, graph_closed


cdef class BoundNode:
    cdef public PartitionContext partition
    cdef public LoopResources resources
    cdef public Poller poller
    cdef public WriteScheduler writer
    cdef public Limiter limiter
    cdef public NodeCounters counters
    cdef public ResultCache cache
    cdef public object plan, name, batcher, outlets, decode, pack, pack_item, actor, method
    cdef public bint streams, reads_streams, is_internal, has_node_inputs, has_templates, quick, interruptible
    cdef public double quick_seconds
