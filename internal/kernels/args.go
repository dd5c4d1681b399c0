package kernels

import "github.com/gpucomm/gpucomm/device/driver"

// VectorBytes is the widest access that a thread makes.
const VectorBytes = 16

// CombineArgs is the parameter of the combine kernels, or with views, of the combine_views kernels.
// Of the N elements, those from Head on fill Vectors aligned vectors in every operand.
type CombineArgs[Operand uintptr | driver.View] struct {
	N, Head, Vectors   int
	SrcCount, DstCount uint32
	Srcs, Dsts         [driver.MaxOperands]Operand
}

// AccumulateArgs is the parameter of the accumulate kernels.
type AccumulateArgs struct {
	Dst    driver.View
	Src    uintptr
	Groups driver.Groups
}

// PermuteArgs is the parameter of permute_1 to permute_16, which move words of that many bytes.
type PermuteArgs struct {
	Dst, Src               driver.View
	DstIndex, SrcIndex     uintptr
	WordsPerElement, Words int
}
