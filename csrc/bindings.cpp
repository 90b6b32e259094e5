#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "abi/nccl.h"
#include "cuda/cublasmp.h"
#include "ring/host_transport.h"
#include "ring/schedule.h"
#include "ring/slow_link.h"

namespace py = pybind11;

namespace overlap {
namespace {

using WithoutGil = py::call_guard<py::gil_scoped_release>;

template <typename... Types>
using Shared = py::class_<Types..., std::shared_ptr<std::tuple_element_t<0, std::tuple<Types...>>>>;

class CallbackWork : public Work {
 public:
  explicit CallbackWork(py::function callback) : callback_(std::move(callback)) {}

  void enqueue(Stream, const Pointers& pointers) const override {
    py::gil_scoped_acquire gil;
    callback_(pointers);
  }

 private:
  py::function callback_;
};

// Works that need no peer. A negative device is the CPU.
struct LocalProgram {
  int device;
  Works works;

  void enqueue(uintptr_t stream, const Pointers& pointers) const {
    std::optional<DeviceScope> scope;
    if (device >= 0) scope.emplace(device);
    enqueue_all(works, reinterpret_cast<Stream>(stream), pointers);
  }
};

void check_interrupt() {
  py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void translate_error(std::exception_ptr thrown) {
  auto raise = [](const char* name, const std::exception& error) {
    py::set_error(py::module_::import("overlap.errors").attr(name), error.what());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const UnsupportedError& error) {
    raise("UnsupportedError", error);
  } catch (const LibraryError& error) {
    raise("LibraryError", error);
  }
}

void bind_libraries(py::module_& module) {
  module.def("load_driver", &abi::Bound<abi::Driver>::load);
  module.def("load_cublaslt", &abi::Bound<abi::CublasLt>::load);
  module.def("load_nccl", &abi::Bound<abi::Nccl>::load);
  module.def("load_cublasmp", &abi::Bound<abi::CublasMp>::load);
  py::dict constants;
#define OVERLAP_EXPORT_CONSTANT(name, value) constants[#name] = value;
  OVERLAP_CUBLASLT_CONSTANTS(OVERLAP_EXPORT_CONSTANT)
  OVERLAP_CUBLASMP_CONSTANTS(OVERLAP_EXPORT_CONSTANT)
  module.attr("CONSTANTS") = constants;
}

void bind_works(py::module_& module) {
  py::class_<Address>(module, "Address")
      .def(py::init<size_t, int64_t>())
      .def_readonly("base", &Address::base)
      .def_readonly("offset", &Address::offset);
  Shared<Work>(module, "Work");
  Shared<CallbackWork, Work>(module, "CallbackWork").def(py::init<py::function>());
  Shared<CopyWork, Work>(module, "CopyWork").def(py::init<Address, Address, int64_t>());
  py::class_<Kernel>(module, "Kernel")
      .def(py::init<int, const std::string&, const std::string&, unsigned, unsigned>());
  py::class_<TensorMap>(module, "TensorMap")
      .def(py::init<int, int, std::vector<uint64_t>, std::vector<uint64_t>, std::vector<uint32_t>,
                    int>());
  module.def("tensor_map_anchor", &tensor_map_anchor);
  Shared<KernelWork, Work>(module, "KernelWork")
      .def(py::init<Kernel, Grid, std::vector<Address>, TensorMaps>());
  py::class_<LtLayout>(module, "LtLayout")
      .def(py::init<int, int64_t, int64_t, int64_t, int, int64_t, uint32_t>());
  Shared<LtProduct>(module, "LtProduct")
      .def(py::init<int, int, const Attributes&, const std::array<LtLayout, 4>&>())
      .def_property_readonly("workspace_bytes", &LtProduct::workspace_bytes);
  Shared<LtWork, Work>(module, "LtWork")
      .def(py::init<std::shared_ptr<LtProduct>, std::array<Address, 4>, Factors,
                    std::map<int, Address>, Address>());
  py::class_<LocalProgram>(module, "LocalProgram")
      .def(py::init<int, Works>())
      .def("enqueue", &LocalProgram::enqueue, WithoutGil());
  module.def("host_bytes", [](uintptr_t address, py::ssize_t bytes) {
    return py::memoryview::from_memory(reinterpret_cast<void*>(address), bytes, false);
  });
}

void bind_ring(py::module_& module) {
  module.attr("MAX_RANKS") = kMaxRanks;
  module.attr("CONTROL_BYTES") = sizeof(Control);
  module.attr("OPERATION_MASK") = kOperationMask;
  module.attr("CREDIT") = kCredit;
#define OVERLAP_OFFSET(name) py::arg(#name) = offsetof(Control, name)
  module.attr("CONTROL_OFFSETS") = py::dict(
      OVERLAP_OFFSET(arrival), OVERLAP_OFFSET(credit), OVERLAP_OFFSET(fault),
      OVERLAP_OFFSET(timeout_ms), OVERLAP_OFFSET(counters), OVERLAP_OFFSET(progress),
      OVERLAP_OFFSET(status), OVERLAP_OFFSET(arrival_route), OVERLAP_OFFSET(credit_route),
      OVERLAP_OFFSET(fault_route));
  module.def("fault_words", [](uint32_t signature, int rank) {
    auto word = [&](Cause cause) { return fault_word(cause, signature, rank); };
    return std::tuple(word(Cause::kNoArrival), word(Cause::kNoCredit), word(Cause::kMismatch));
  });
  Shared<Transport>(module, "Transport")
      .def_property_readonly("control", [](const Transport& link) { return link.field(0); })
      .def("reset", &Transport::reset, WithoutGil())
      .def("set_timeout", &Transport::set_timeout, WithoutGil())
      .def("store",
           [](Transport& link, uintptr_t destination, const std::vector<uint64_t>& words) {
             link.store(destination, words.data(), words.size() * sizeof(uint64_t));
           })
      .def("fault", &Transport::fault);
  Shared<HostTransport, Transport>(module, "HostTransport")
      .def(py::init([](int rank, std::vector<uintptr_t> controls, uintptr_t status) {
        return std::make_shared<HostTransport>(rank, std::move(controls), status, check_interrupt);
      }));
  Shared<CudaTransport, Transport>(module, "CudaTransport")
      .def(py::init<int, std::vector<uintptr_t>, int, uintptr_t, Kernel, Kernel>());
  Shared<SlowLinkTransport, CudaTransport>(module, "SlowLinkTransport")
      .def(py::init<int, uintptr_t, int, uintptr_t, Kernel, Kernel>())
      .def("set_route", [](SlowLinkTransport& link, uintptr_t outbound, uintptr_t inbound,
                           uintptr_t inbox, int64_t slot_bytes, int64_t crossing_bytes,
                           bool both_ways) {
        link.set_route({outbound, inbound, inbox, slot_bytes, crossing_bytes, both_ways});
      });
  py::class_<Piece>(module, "Piece").def(py::init<uintptr_t, Address, int64_t>());
  py::enum_<Exchange::Kind>(module, "ExchangeKind")
      .value("GATHER", Exchange::Kind::kGather)
      .value("SCATTER", Exchange::Kind::kScatter)
      .value("PUSHED", Exchange::Kind::kPushed)
      .value("DIRECT", Exchange::Kind::kDirect)
      .value("GATED", Exchange::Kind::kGated)
      .value("COUNTED", Exchange::Kind::kCounted);
  py::class_<Exchange>(module, "Exchange")
      .def(py::init<Exchange::Kind, uint32_t, int, Works, std::vector<Works>, std::vector<Message>,
                    Works>())
      .def_readwrite("count", &Exchange::count);
  py::class_<Schedule>(module, "Schedule")
      .def(py::init<std::shared_ptr<Transport>, std::vector<Exchange>,
                    std::vector<std::pair<Address, int64_t>>>())
      .def(
          "enqueue",
          [](const Schedule& schedule, uintptr_t stream, const Pointers& pointers) {
            schedule.enqueue(reinterpret_cast<Stream>(stream), pointers);
          },
          WithoutGil());
}

void bind_cublasmp(py::module_& module) {
  module.def("new_nccl_id", [] { return py::bytes(new_nccl_id()); });
  Shared<MpSession>(module, "MpSession")
      .def(py::init([](int device, const std::string& nccl_id, int rank, int size) {
        py::gil_scoped_release unlocked;
        return std::make_shared<MpSession>(device, nccl_id, rank, size);
      }))
      .def_property_readonly("capacity", &MpSession::capacity)
      .def("resize", &MpSession::resize, WithoutGil())
      .def("all_gather", &MpSession::all_gather, WithoutGil())
      .def("close", &MpSession::close, WithoutGil())
      .def("abort", &MpSession::abort, WithoutGil());
  py::class_<MpLayout>(module, "MpLayout")
      .def(py::init<int, int64_t, int64_t, int64_t, int64_t, int64_t, bool>());
  py::class_<MpProduct>(module, "MpProduct")
      .def(py::init<std::shared_ptr<MpSession>, int, const Attributes&, std::array<int64_t, 3>,
                    const std::array<MpLayout, 3>&>())
      .def_property_readonly("workspace_bytes", &MpProduct::workspace_bytes)
      .def("run", &MpProduct::run, WithoutGil());
}

}  // namespace
}  // namespace overlap

PYBIND11_MODULE(_C, module) {
  py::register_local_exception_translator(overlap::translate_error);
  overlap::bind_libraries(module);
  overlap::bind_works(module);
  overlap::bind_ring(module);
  overlap::bind_cublasmp(module);
}
