/* The runtime as a shared library, which a Python process loads once for all its models. */
#include "dynfuse_runtime.h"
