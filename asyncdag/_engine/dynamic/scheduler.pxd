from ..._transport.sockets.write_scheduler cimport WriteScheduler


cdef class Scheduler:
    cdef public object execution, executor, run, bind_buffer, loop, thread, queue, _pins, _failure_state
    cdef public WriteScheduler writer
    cdef public dict subgraphs
    cdef public Py_ssize_t running, live_nodes
    cdef public bint returned, over, scheduled

    cpdef enqueue(self, item)
    cpdef schedule(self)
    cpdef flush(self)
