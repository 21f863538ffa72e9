"""`places.py` in C's terms. Its table has one slot for each hash, and a newcomer takes the slot."""

from cpython.ref cimport PyObject

cdef extern from "Python.h":
    ctypedef struct PyFrameObject
    PyFrameObject* PyEval_GetFrame()
    int PyFrame_GetLasti(PyFrameObject*)

cdef extern from *:
    """
    #define code_of(frame) ((PyObject*) PyFrame_GetCode((PyFrameObject*) frame))
    static PyObject* caller_of(PyObject* frame) {
        PyObject* outer = (PyObject*) PyFrame_GetBack((PyFrameObject*) frame);
        return outer || PyErr_Occurred() ? outer : Py_NewRef(Py_None);
    }
    """
    object code_of(object frame)
    object caller_of(object frame)


cdef class Places:
    def __init__(self, answer_at, otherwise):
        self._answer_at, self._otherwise = answer_at, otherwise
        self._codes, self._answers = [None] * SLOTS, [None] * SLOTS

    def nearest(self):
        # Compiled functions have no frames, so the innermost one may be the user's already.
        cdef PyObject* innermost = <PyObject*> PyEval_GetFrame()
        cdef int instruction
        cdef size_t slot
        if innermost == NULL:
            return self._otherwise(None)
        frame = <object> innermost
        while True:
            code, instruction = code_of(frame), PyFrame_GetLasti(<PyFrameObject*> frame)
            slot = ((<size_t> <PyObject*> code >> 4) * 31 + (<size_t> instruction >> 1)) % SLOTS
            if self._codes[slot] is code and self._instructions[slot] == instruction:
                answer = self._answers[slot]
            else:
                answer = self._answer_at(frame)
                # To free these could run Python code, which must not find the slot half written.
                evicted = self._codes[slot], self._answers[slot]
                self._codes[slot], self._instructions[slot], self._answers[slot] = code, instruction, answer
            if answer is not None:
                return answer
            outer = caller_of(frame)
            if outer is None:
                return self._otherwise(frame)
            frame = outer
