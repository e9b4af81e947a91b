from .layout cimport Foreign

cpdef str library_of(cls)
cpdef Foreign borrow_from_library(int gpu, value)
