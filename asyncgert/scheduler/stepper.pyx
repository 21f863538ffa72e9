"""`stepper.py` in C's terms, where a coroutine can end without a StopIteration."""

from cpython.time cimport perf_counter as c_perf_counter
from cpython.ref cimport Py_DECREF, PyObject

cdef extern from "Python.h":
    ctypedef enum PySendResult:
        PYGEN_RETURN
        PYGEN_ERROR
    PySendResult PyIter_Send(object iterator, object value, PyObject** result) except PYGEN_ERROR
    int PyContext_Enter(object context) except -1
    int PyContext_Exit(object context) except -1

DONE = object()
cdef object done = DONE


cpdef double perf_counter() noexcept:
    return c_perf_counter()


cpdef run_in(context, fn, argument):
    PyContext_Enter(context)
    try:
        return fn(argument)
    finally:
        PyContext_Exit(context)


cdef class Stepper:
    def send(self, coroutine, /):
        cdef PyObject* given
        if coroutine is not None:
            self.stepped = coroutine
        self._is_running = True
        try:
            has_ended = PyIter_Send(self.stepped, None, &given) == PYGEN_RETURN
        finally:
            self._is_running = False
        value = <object> given
        Py_DECREF(value)
        if not has_ended:
            return value
        self.stepped, self.result = None, value
        return done

    def throw(self, error, /):
        self._is_running = True
        try:
            return self.stepped.throw(error)
        except StopIteration as end:
            self.stepped, self.result = None, end.value
            return done
        finally:
            self._is_running = False

    def is_running(self):
        return self._is_running

    cpdef close(self):
        pass
