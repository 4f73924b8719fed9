#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "api.h"

namespace py = pybind11;
using namespace attnmask;

// Structs are built from their fields, in the order of api.h.
PYBIND11_MODULE(_hopper, m) {
  using A = Address;
  py::class_<Tensor>(m, "Tensor", py::module_local()).def(py::init<A, int, int, int, int, int64_t, int64_t, int64_t>());
  py::class_<Plan>(m, "Plan", py::module_local()).def(py::init<A, A, A, A, A, int, int, int>());
  py::class_<Call>(m, "Call", py::module_local())
      .def(py::init<Tensor, Tensor, Tensor, Plan, bool, bool, float, float, int, A>());
  py::class_<Launch>(m, "Launch", py::module_local()).def(py::init<int, int, int, int, int, int, int, A, A>());
  py::class_<Forward>(m, "Forward", py::module_local()).def(py::init<Tensor, A, A, A, A, A>());
  py::class_<Backward>(m, "Backward", py::module_local())
      .def(py::init<Tensor, Tensor, Tensor, Tensor, Tensor, A, A, A, A, int, A, A, A>());

  auto as_tuples = [](const std::vector<Tiling>& tilings) {
    py::list rows;
    for (const Tiling& t : tilings)
      rows.append(py::make_tuple(t.dim, t.value_dim, t.parts, t.part_rows, t.block_n, t.blocks_per_sm, t.few,
                                 t.short_spans, t.long_spans));
    return py::tuple(rows);
  };
  m.attr("FORWARD_TILINGS") = as_tuples(forward_tilings());
  m.attr("DQ_TILINGS") = as_tuples(dq_tilings());
  m.attr("DKDV_TILINGS") = as_tuples(dkdv_tilings());
  m.attr("MAX_SPLITS") = kMaxSplits;
  m.attr("RECORD_SIZE") = kRecordSize;
  m.attr("WIDE_DQ_PANEL") = kWideDqPanel;

  m.def("check_device", check_device);
  m.def("forward", forward);
  m.def("combine_splits", combine_splits);
  m.def("prepare_backward", prepare_backward);
  m.def("backward_dq", backward_dq);
  m.def("backward_dkdv", backward_dkdv);
  m.def("finish_backward", finish_backward);
}
