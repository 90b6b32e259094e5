from collections.abc import Callable, Mapping, Sequence
from enum import Enum

CONSTANTS: dict[str, int]
MAX_RANKS: int
CONTROL_BYTES: int
OPERATION_MASK: int
CREDIT: int
CONTROL_OFFSETS: dict[str, int]

def load_driver(path: str, /) -> None: ...
def load_cublaslt(path: str, /) -> None: ...
def load_nccl(path: str, /) -> None: ...
def load_cublasmp(path: str, /) -> None: ...
def host_bytes(address: int, count: int, /) -> memoryview: ...
def fault_words(signature: int, rank: int, /) -> tuple[int, int, int]: ...
def tensor_map_anchor(device: int, /) -> int: ...
def new_nccl_id() -> bytes: ...

class Address:
    base: int
    offset: int
    def __init__(self, base: int, offset: int, /) -> None: ...

class Work: ...

class CallbackWork(Work):
    def __init__(self, callback: Callable[[list[int]], object], /) -> None: ...

class CopyWork(Work):
    def __init__(self, destination: Address, source: Address, count: int, /) -> None: ...

class Kernel:
    def __init__(
        self, device: int, cubin: bytes, name: str, threads: int, shared_bytes: int, /
    ) -> None: ...

class TensorMap:
    def __init__(
        self,
        device: int,
        element_bytes: int,
        sizes: Sequence[int],
        strides: Sequence[int],
        box: Sequence[int],
        swizzle: int,
        /,
    ) -> None: ...

class KernelWork(Work):
    def __init__(
        self,
        kernel: Kernel,
        grid: Sequence[int],
        arguments: Sequence[Address],
        maps: Mapping[int, TensorMap],
        /,
    ) -> None: ...

class LtLayout:
    def __init__(
        self,
        data_type: int,
        rows: int,
        columns: int,
        leading: int,
        batch: int,
        batch_stride: int,
        alignment: int,
        /,
    ) -> None: ...

class LtProduct:
    workspace_bytes: int
    def __init__(
        self,
        device: int,
        compute_type: int,
        attributes: Mapping[int, tuple[int, int]],
        abcd: Sequence[LtLayout],
        /,
    ) -> None: ...

class LtWork(Work):
    def __init__(
        self,
        product: LtProduct,
        abcd: Sequence[Address],
        factors: tuple[float, float] | Address,
        pointer_attributes: Mapping[int, Address],
        workspace: Address,
        /,
    ) -> None: ...

class LocalProgram:
    def __init__(self, device: int, works: Sequence[Work], /) -> None: ...
    def enqueue(self, stream: int, pointers: Sequence[int], /) -> None: ...

class Transport:
    control: int
    def reset(self) -> None: ...
    def set_timeout(self, timeout_ms: int, /) -> None: ...
    def store(self, destination: int, words: Sequence[int], /) -> None: ...
    def fault(self) -> int: ...

class HostTransport(Transport):
    def __init__(self, rank: int, controls: Sequence[int], status: int, /) -> None: ...

class CudaTransport(Transport):
    def __init__(
        self,
        rank: int,
        controls: Sequence[int],
        device: int,
        status: int,
        take: Kernel,
        finish: Kernel,
        /,
    ) -> None: ...

class SlowLinkTransport(CudaTransport):
    def __init__(
        self, size: int, control: int, device: int, status: int, take: Kernel, finish: Kernel, /
    ) -> None: ...
    def set_route(
        self,
        outbound: int,
        inbound: int,
        inbox: int,
        slot_bytes: int,
        crossing_bytes: int,
        both_ways: bool,
        /,
    ) -> None: ...

class Piece:
    def __init__(self, destination: int, source: Address, count: int, /) -> None: ...

class ExchangeKind(Enum):
    GATHER = ...
    SCATTER = ...
    PUSHED = ...
    DIRECT = ...
    GATED = ...
    COUNTED = ...

class Exchange:
    count: int
    def __init__(
        self,
        kind: ExchangeKind,
        signature: int,
        lanes: int,
        prologue: Sequence[Work],
        chunks: Sequence[Sequence[Work]],
        messages: Sequence[Sequence[Piece]],
        epilogue: Sequence[Work],
        /,
    ) -> None: ...

class Schedule:
    def __init__(
        self,
        transport: Transport,
        exchanges: Sequence[Exchange],
        outputs: Sequence[tuple[Address, int]],
        /,
    ) -> None: ...
    def enqueue(self, stream: int, pointers: Sequence[int], /) -> None: ...

class MpSession:
    capacity: int
    def __init__(self, device: int, nccl_id: bytes, rank: int, size: int, /) -> None: ...
    def resize(self, count: int, keep_old: bool, /) -> None: ...
    def all_gather(
        self, destination: int, source: int, shard_bytes: int, stream: int, /
    ) -> None: ...
    def close(self, keep_communicator: bool, /) -> None: ...
    def abort(self) -> None: ...

class MpLayout:
    def __init__(
        self,
        data_type: int,
        rows: int,
        columns: int,
        block_rows: int,
        block_columns: int,
        leading: int,
        on_row_grid: bool,
        /,
    ) -> None: ...

class MpProduct:
    workspace_bytes: int
    def __init__(
        self,
        session: MpSession,
        compute_type: int,
        attributes: Mapping[int, tuple[int, int]],
        mnk: Sequence[int],
        abd: Sequence[MpLayout],
        /,
    ) -> None: ...
    def run(
        self,
        a: int,
        b: int,
        d: int,
        device_factors: int,
        pointer_attributes: Mapping[int, int],
        gathered: int,
        gathered_bytes: int,
        stream: int,
        /,
    ) -> None: ...
