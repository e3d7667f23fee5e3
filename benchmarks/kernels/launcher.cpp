// Launches a CUDA kernel from Python as `torch.mps.compile_shader`'s native functions launch a Metal one:
// `function(*arguments, threads=..., group_size=...)`, with no Python in between.
#include <Python.h>
#include <dlfcn.h>

#include <cstdint>

namespace {

constexpr int MOST_ARGUMENTS = 31, DEFAULT_GROUP = 256;

using Launch = int (*)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**);
Launch launch_kernel;
int (*set_context)(void*);
void* context;
PyObject *data_ptr, *current_stream, *zero;

// A number or a list of them becomes int64 or float32 values, and a tensor its address.
bool bind(PyObject* argument, char* bytes) {
  const bool is_list = PyList_Check(argument) || PyTuple_Check(argument);
  if (!is_list && !PyLong_Check(argument) && !PyFloat_Check(argument)) {
    PyObject* address = PyObject_CallMethodNoArgs(argument, data_ptr);
    if (!address) return false;
    *reinterpret_cast<uint64_t*>(bytes) = PyLong_AsUnsignedLongLong(address);
    Py_DECREF(address);
    return true;
  }
  const Py_ssize_t count = is_list ? PySequence_Fast_GET_SIZE(argument) : 1;
  PyObject** items = is_list ? PySequence_Fast_ITEMS(argument) : &argument;
  if (count == 0 || count * 8 > CONSTANT_BYTES) {
    PyErr_SetString(PyExc_ValueError, "a list is empty or too long");
    return false;
  }
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (PyFloat_Check(items[0])) reinterpret_cast<float*>(bytes)[i] = PyFloat_AsDouble(items[i]);
    else reinterpret_cast<int64_t*>(bytes)[i] = PyLong_AsLongLong(items[i]);
  }
  return !PyErr_Occurred();
}

void read_sizes(PyObject* given, unsigned* sizes) {
  if (PyLong_Check(given)) sizes[0] = PyLong_AsUnsignedLong(given);
  else for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(given); ++i) sizes[i] = PyLong_AsUnsignedLong(PySequence_Fast_GET_ITEM(given, i));
}

// `self` holds the kernel's handle.
PyObject* call(PyObject* self, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
  alignas(8) char values[MOST_ARGUMENTS][CONSTANT_BYTES];
  void* addresses[MOST_ARGUMENTS + 1];
  unsigned threads[3] = {0, 1, 1}, group[3] = {DEFAULT_GROUP, 1, 1}, grid[3];
  if (count > MOST_ARGUMENTS) return PyErr_Format(PyExc_ValueError, "too many buffers");
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (!bind(arguments[i], values[i])) return nullptr;
    addresses[i] = values[i];
  }
  addresses[count] = threads;
  for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i) {
    PyObject* name = PyTuple_GET_ITEM(keywords, i);
    if (!PyUnicode_CompareWithASCIIString(name, "threads")) read_sizes(arguments[count + i], threads);
    else if (!PyUnicode_CompareWithASCIIString(name, "group_size")) read_sizes(arguments[count + i], group);
    else return PyErr_Format(PyExc_TypeError, "%U is not supported on CUDA", name);
  }
  for (int axis = 0; axis < 3; ++axis) grid[axis] = (uint64_t(threads[axis]) + group[axis] - 1) / group[axis];

  PyObject* stream = PyErr_Occurred() ? nullptr : PyObject_CallOneArg(current_stream, zero);
  if (!stream) return nullptr;
  void* handle = PyLong_AsVoidPtr(stream);
  Py_DECREF(stream);
  thread_local const int context_status = set_context(context);
  const int status = context_status ? context_status : launch_kernel(
      PyLong_AsVoidPtr(self), grid[0], grid[1], grid[2], group[0], group[1], group[2], 0, handle, addresses, nullptr);
  if (status) return PyErr_Format(PyExc_RuntimeError, "the launch failed with CUDA error %d", status);
  Py_RETURN_NONE;
}

PyMethodDef call_definition = {"launch", reinterpret_cast<PyCFunction>(call), METH_FASTCALL | METH_KEYWORDS, nullptr};

// function(kernel handle, context handle, function from a device's index to its stream's handle)
PyObject* function(PyObject*, PyObject* const* arguments, Py_ssize_t) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (!driver) return PyErr_Format(PyExc_OSError, "%s", dlerror());
  launch_kernel = reinterpret_cast<Launch>(dlsym(driver, "cuLaunchKernel"));
  set_context = reinterpret_cast<int (*)(void*)>(dlsym(driver, "cuCtxSetCurrent"));
  context = PyLong_AsVoidPtr(arguments[1]);
  current_stream = Py_NewRef(arguments[2]);
  return PyCFunction_New(&call_definition, arguments[0]);
}

PyMethodDef functions[] = {{"function", reinterpret_cast<PyCFunction>(function), METH_FASTCALL, nullptr}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "launcher", nullptr, -1, functions};

}  // namespace

PyMODINIT_FUNC PyInit_launcher() {
  data_ptr = PyUnicode_InternFromString("data_ptr");
  zero = PyLong_FromLong(0);
  return PyModule_Create(&definition);
}
