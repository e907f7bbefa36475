// The instruction set that the hot loops use, chosen at run time.
#pragma once

namespace sparsefix {

// In the order of INSTRUCTION_SETS in torchsparsefix/_primitives/backends.py.
enum class InstructionSet { portable, avx2, avx512 };

InstructionSet instruction_set();

}  // namespace sparsefix
