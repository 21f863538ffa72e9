from asyncgert.scheduler.attempt cimport Attempt
from asyncgert.scheduler.calls cimport make_calls, report_end, report_start
from asyncgert.scheduler.plan cimport Activation, Call, Step
from asyncgert.scheduler.ready cimport WorkerState
from asyncgert.scheduler.run cimport Run
from asyncgert.waiting.holding cimport enter

cdef _prepare(Run run, Attempt attempt, Step step, Activation activation)
cdef _keys(node, Activation activation)
