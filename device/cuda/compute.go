//go:build !nocuda

package cuda

import (
	"fmt"
	"math/bits"

	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/kernels"
	"github.com/gpucomm/gpucomm/reduceops"
)

// layout has every bit that is set in one of v's addresses or steps, so its lowest gives v's alignment.
func layout(v driver.View) uintptr {
	if v.Width == 0 {
		return v.Ptr
	}
	return v.Ptr | uintptr(v.Width|v.Stride|v.Skip)
}

// plan is how a Combine divides its elements: head single ones, then whole vectors, then the rest.
type plan struct {
	head, vectors int
	strided       bool
	layout        uintptr // of all operands together
}

func planCombine(dsts, srcs []driver.View, size, n int) (p plan) {
	var disagreement uintptr
	for _, views := range [...][]driver.View{dsts, srcs} {
		for _, v := range views {
			p.strided = p.strided || v.Width != 0
			p.layout |= layout(v)
			disagreement |= v.Ptr ^ srcs[0].Ptr
		}
	}
	// Contiguous operands that are equally far off a boundary reach one after the same few elements.
	if gap := int(-srcs[0].Ptr % kernels.VectorBytes); p.layout%kernels.VectorBytes == 0 ||
		!p.strided && disagreement%kernels.VectorBytes == 0 && gap%size == 0 {
		p.head = min(gap/size, n)
		p.vectors = (n - p.head) * size / kernels.VectorBytes
	}
	return p
}

// checkElements refuses what would be a fault on the GPU, which ruins the context for good.
func checkElements(t reduceops.Type, layout uintptr, n int) error {
	align := min(t.Size(), 8)
	if t == reduceops.TypeComplex64 {
		align = 4
	}
	if layout%uintptr(align) != 0 {
		return fmt.Errorf("cuda: an operand of %v is not aligned to %d bytes", t, align)
	}
	if n < 0 {
		return fmt.Errorf("cuda: cannot combine %d elements", n)
	}
	return nil
}

func (s *stream) Combine(t reduceops.Type, op reduceops.Operator, dsts, srcs []driver.View, n int) error {
	if min(len(dsts), len(srcs)) < 1 || max(len(dsts), len(srcs)) > driver.MaxOperands {
		return fmt.Errorf("cuda: Combine takes 1 to %d inputs and outputs, not %d and %d", driver.MaxOperands, len(srcs), len(dsts))
	}
	r, err := s.gpu.reductionOf(t, op)
	if err != nil {
		return err
	}
	p := planCombine(dsts, srcs, t.Size(), n)
	if err := checkElements(t, p.layout, n); err != nil {
		return err
	}
	grid := s.gpu.gridFor(max(p.vectors, n-p.vectors*kernels.VectorBytes/t.Size()))
	if p.strided {
		return launchCombine(s, r.combineViews, grid, p, dsts, srcs, n, func(v driver.View) driver.View { return v })
	}
	return launchCombine(s, r.combine, grid, p, dsts, srcs, n, func(v driver.View) uintptr { return v.Ptr })
}

func launchCombine[Operand uintptr | driver.View](s *stream, k *Kernel[only[kernels.CombineArgs[Operand]]],
	grid Grid, p plan, dsts, srcs []driver.View, n int, operand func(driver.View) Operand,
) error {
	frame := k.frames.Get()
	args := &frame.params.args
	args.N, args.Head, args.Vectors = n, p.head, p.vectors
	args.SrcCount, args.DstCount = uint32(len(srcs)), uint32(len(dsts))
	for i, v := range srcs {
		args.Srcs[i] = operand(v)
	}
	for i, v := range dsts {
		args.Dsts[i] = operand(v)
	}
	return k.launch(s, grid, frame)
}

func (s *stream) Accumulate(t reduceops.Type, op reduceops.Operator, dst driver.View, src uintptr, groups driver.Groups) error {
	r, err := s.gpu.reductionOf(t, op)
	if err != nil {
		return err
	}
	if err := checkElements(t, layout(dst)|src, groups.Count); err != nil {
		return err
	}
	frame := r.accumulate.frames.Get()
	frame.params.args = kernels.AccumulateArgs{Dst: dst, Src: src, Groups: groups}
	return r.accumulate.launch(s, s.gpu.gridFor(groups.Count), frame)
}

func (s *stream) Move(dst, src driver.View, bytes int) error {
	if dst.Width == 0 && src.Width == 0 {
		return s.Copy(dst.Ptr, src.Ptr, driver.Bytes(bytes))
	}
	word := 1 << widestWord(dst, src, bytes)
	return s.Permute(dst, 0, src, 0, word, bytes/word)
}

// widestWord returns the base-2 logarithm of the widest word that divides bytes and suits both views.
func widestWord(dst, src driver.View, bytes int) int {
	return bits.TrailingZeros(uint(layout(dst)|layout(src)) | uint(bytes) | kernels.VectorBytes)
}

func (s *stream) Permute(dst driver.View, dstIndex uintptr, src driver.View, srcIndex uintptr, elemSize, n int) error {
	if elemSize < 1 || n < 0 {
		return fmt.Errorf("cuda: cannot move %d elements of %d bytes", n, elemSize)
	}
	loaded, err := s.gpu.kernelsOf(reduceops.TypeOpaque)
	if err != nil {
		return err
	}
	shift := widestWord(dst, src, elemSize)
	k, perElement := loaded.permute[shift], elemSize>>shift
	frame := k.frames.Get()
	frame.params.args = kernels.PermuteArgs{
		Dst: dst, Src: src, DstIndex: dstIndex, SrcIndex: srcIndex, WordsPerElement: perElement, Words: n * perElement,
	}
	return k.launch(s, s.gpu.gridFor(n*perElement), frame)
}
