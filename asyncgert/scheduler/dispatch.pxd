from asyncgert.scheduler.attempt cimport Attempt
from asyncgert.scheduler.calls cimport make_calls
from asyncgert.scheduler.plan cimport Activation, Step
from asyncgert.scheduler.ready cimport WorkerState
from asyncgert.scheduler.run cimport Run

cdef _prepare(Run run, Attempt attempt, Step step, Activation activation)
cdef _keys(node, Activation activation)
