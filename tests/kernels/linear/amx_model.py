"""AMX as Intel's manual specifies it, for compiled code to call in place of the instructions."""

import ctypes
import struct

import numpy as np
from llvmlite import ir

I64 = ir.IntType(64)
CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
INSTRUCTIONS = ["ldtilecfg", "tilerelease", "tileloadd64", "tilestored64", "tilezero", "tdpbsud"]


class MatrixUnit:
    """It serves one thread. What would be an invalid opcode is kept in `faults`."""

    def __init__(self):
        self.products = 0
        self.faults = []
        self._tiles = {}
        self._callback = CALLBACK(self._execute)

    def emit(self, builder, instruction, *operands):
        words = [
            builder.ptrtoint(each, I64) if each.type.is_pointer else builder.zext(each, I64)
            for each in operands
        ]
        kind = ir.FunctionType(ir.VoidType(), [I64] * 4)
        address = I64(ctypes.cast(self._callback, ctypes.c_void_p).value)
        arguments = [I64(INSTRUCTIONS.index(instruction)), *words, *[I64(0)] * (3 - len(words))]
        builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)

    def _execute(self, number, *operands):
        try:
            getattr(self, INSTRUCTIONS[number])(*operands)
        except Exception as error:
            self.faults.append(f"{INSTRUCTIONS[number]}: {error!r}")

    def ldtilecfg(self, address, *_):
        config = ctypes.string_at(address, 64)
        widths = struct.unpack_from("<16H", config, 16)
        rows = config[48:]
        assert config[:16] == b"\1" + bytes(15) and not any((*widths[8:], *rows[8:]))
        assert max(widths) <= 64 and max(rows) <= 16
        self._tiles = {i: np.zeros((rows[i], widths[i]), np.uint8) for i in range(8) if rows[i]}

    def tilerelease(self, *_):
        self._tiles = {}

    def tileloadd64(self, tile, address, stride):
        for number, row in enumerate(self._tiles[tile]):
            ctypes.memmove(row.ctypes.data, address + number * stride, len(row))

    def tilestored64(self, tile, address, stride):
        for number, row in enumerate(self._tiles[tile]):
            ctypes.memmove(address + number * stride, row.ctypes.data, len(row))

    def tilezero(self, tile, *_):
        self._tiles[tile][:] = 0

    def tdpbsud(self, *registers):
        sums, first, second = (self._tiles[each] for each in registers)
        assert len(set(registers)) == 3
        assert (len(sums), sums.shape[1]) == (len(first), second.shape[1])
        assert first.shape[1] == 4 * len(second)
        signed = first.view(np.int8).astype(np.int32).reshape(len(first), -1, 4)
        unsigned = second.astype(np.int32).reshape(len(second), -1, 4)
        sums.view(np.int32)[:] += np.einsum("mki,kni->mn", signed, unsigned)
        self.products += 1
