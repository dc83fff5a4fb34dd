// The little of Python's C API that the extension needs, under pybind11's names. That library and nanobind each take
// longer to compile, with no function bound, than a model's kernels do, and every cold start would wait for it.
#pragma once

#include <Python.h>

#include <stdexcept>
#include <string_view>
#include <type_traits>
#include <utility>

namespace ds_ops::py {

struct error_already_set {};

struct value_error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// With the format of PyUnicode_FromFormat.
template <typename... Values>
[[noreturn]] void raise(PyObject* type, const char* format, Values... values) {
  PyErr_Format(type, format, values...);
  throw error_already_set();
}

// Passes on the result of a function that gives `failure` when it has raised.
template <typename T>
T unless_raised(T result, T failure = {}) {
  if (result == failure && PyErr_Occurred()) throw error_already_set();
  return result;
}

class object;

// A borrowed reference. Arguments, and the items of the tuples among them, outlive a call.
class handle {
 public:
  handle(PyObject* pointer) : pointer_(pointer) {}

  PyObject* ptr() const { return pointer_; }
  bool is(handle other) const { return pointer_ == other.pointer_; }
  bool is_none() const { return is(Py_None); }
  bool is_int() const { return PyLong_Check(pointer_); }
  bool is_tuple() const { return PyTuple_Check(pointer_); }
  object attr(const char* name) const;

  template <typename T>
  T cast() const {
    if constexpr (std::is_same_v<T, bool>) {
      return unless_raised(PyObject_IsTrue(pointer_), -1);
    } else if constexpr (std::is_integral_v<T>) {
      const long long value = unless_raised(PyLong_AsLongLong(pointer_), -1LL);
      if (T(value) != value) raise(PyExc_OverflowError, "%lld is too large for a kernel's parameter", value);
      return value;
    } else if constexpr (std::is_floating_point_v<T>) {
      return unless_raised(PyFloat_AsDouble(pointer_), -1.0);
    } else if constexpr (std::is_same_v<T, std::string_view>) {
      return unless_raised(PyUnicode_AsUTF8(pointer_));
    } else {
      return T(*this);
    }
  }

 private:
  PyObject* pointer_;
};

// Owns the new reference that a function of the C API has returned.
class object : public handle {
 public:
  explicit object(PyObject* result) : handle(unless_raised(result)) {}
  object(const object&) = delete;
  ~object() { Py_DECREF(ptr()); }
};

inline object handle::attr(const char* name) const { return object(PyObject_GetAttrString(pointer_, name)); }
inline object import(const char* name) { return object(PyImport_ImportModule(name)); }
inline handle none() { return Py_None; }

class tuple : public handle {
 public:
  tuple(handle value) : handle(value) {
    if (!is_tuple()) raise(PyExc_TypeError, "a kernel takes a tuple here, not %s", Py_TYPE(ptr())->tp_name);
  }

  int size() const { return PyTuple_GET_SIZE(ptr()); }
  handle operator[](int index) const { return unless_raised(PyTuple_GetItem(ptr(), index)); }
};

// Runs a body that Python has called. Its exception becomes Python's.
template <typename Body>
PyObject* guarded(Body body) {
  try {
    return body();
  } catch (error_already_set) {
  } catch (const std::exception& error) {
    PyObject* const type = dynamic_cast<const value_error*>(&error) ? PyExc_ValueError : PyExc_RuntimeError;
    PyErr_Format(type, "%s", error.what());
  }
  return nullptr;
}

template <typename Result, typename Self, typename... Parameters, size_t... kIndices>
PyObject* call_with(Result (*function)(const Self&, Parameters...), const Self& self, PyObject* const* arguments,
                    std::index_sequence<kIndices...>) {
  const auto call = [&] { return function(self, handle(arguments[kIndices]).cast<std::decay_t<Parameters>>()...); };
  if constexpr (std::is_void_v<Result>) {
    call();
    Py_RETURN_NONE;
  } else {
    return std::is_same_v<Result, bool> ? PyBool_FromLong(call()) : PyLong_FromLongLong(call());
  }
}

// Calls function(self, ...) with Python's positional arguments, each cast to its parameter's type.
template <typename Result, typename Self, typename... Parameters>
PyObject* call(Result (*function)(const Self&, Parameters...), const Self& self, PyObject* const* arguments,
               Py_ssize_t count) {
  constexpr Py_ssize_t kCount = sizeof...(Parameters);
  return guarded([&] {
    if (count != kCount) raise(PyExc_TypeError, "this launch takes %zd arguments, not %zd", kCount, count);
    return call_with(function, self, arguments, std::index_sequence_for<Parameters...>());
  });
}

}  // namespace ds_ops::py
