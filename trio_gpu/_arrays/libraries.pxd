from .layout cimport Foreign

cpdef str library_of(type cls)
cpdef Foreign borrow_from_library(int gpu, value)
