package sim

import (
	"cmp"
	"fmt"

	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/reduceops"
)

// element is what a kernel's operand must be laid out for.
type element struct{ size, align int }

var (
	byteElement  = element{1, 1}
	indexElement = element{4, 4}
)

func elementOf(t reduceops.Type) element {
	size := t.Size()
	if t == reduceops.TypeComplex64 {
		return element{size, 4}
	}
	return element{size, min(size, 8)}
}

// launch queues one of the built-in kernels, once check has accepted it and added its operands.
func (s *stream) launch(t reduceops.Type, w work, check func(*context) error) error {
	return s.do(w.call, func() error {
		c := s.context
		if w.n < 0 || w.size <= 0 {
			return fmt.Errorf("%d elements of %d bytes are not valid", w.n, w.size)
		}
		if w.n == 0 {
			return nil
		}
		if !c.loaded[t] {
			err := c.enter(callLoadKernels)
			if err == nil {
				err = c.load(t)
			}
			if err != nil {
				return fmt.Errorf("loading the kernels: %w", err)
			}
		}
		if err := s.makeRoom(); err != nil {
			return err
		}
		if err := check(c); err != nil {
			return err
		}
		c.counters.Launches++
		s.push(w)
		return nil
	})
}

// operand adds a view of at least n elements to the work being drafted.
func (c *context) operand(name string, v driver.View, e element, n int) error {
	s, err := c.resolve(v, product(n, e.size))
	switch {
	case err != nil:
		return fmt.Errorf("%s: %w", name, err)
	case v.Ptr%uintptr(e.align) != 0:
		return fmt.Errorf("%s: %#x is misaligned for elements of %d bytes", name, v.Ptr, e.size)
	case v.Width != 0 && (v.Width%e.size != 0 || v.Stride%e.size != 0 || v.Skip%e.size != 0):
		return fmt.Errorf("%s: width %d, stride %d and skip %d are not all multiples of %d", name, v.Width, v.Stride, v.Skip, e.size)
	}
	c.operands = append(c.operands, s)
	return nil
}

// elementwise adds the operands of a kernel that maps n elements of srcs to n of dsts.
func (c *context) elementwise(dsts, srcs []driver.View, e element, n int) error {
	for _, v := range dsts {
		if err := c.operand("dst", v, e, n); err != nil {
			return err
		}
	}
	for _, v := range srcs {
		if err := c.operand("src", v, e, n); err != nil {
			return err
		}
	}
	outputs, inputs := c.operands[:len(dsts)], c.operands[len(dsts):]
	for i := range outputs {
		for j := range inputs {
			if outputs[i].overlapsPartly(&inputs[j], n*e.size) {
				return errOverlap
			}
		}
	}
	c.counters.moved(outputs, inputs, n*e.size)
	return nil
}

func builtin(call Call, t reduceops.Type, op reduceops.Operator) (*reduceops.Reduction, error) {
	r := reduceops.Builtin(t, op)
	if r == nil {
		return nil, call.failed(fmt.Errorf("there is no kernel for %v of %v", op, t))
	}
	return r, nil
}

func (s *stream) Combine(t reduceops.Type, op reduceops.Operator, dsts, srcs []driver.View, n int) error {
	r, err := builtin(CallCombine, t, op)
	if err != nil {
		return err
	}
	if min(len(dsts), len(srcs)) < 1 || max(len(dsts), len(srcs)) > driver.MaxOperands {
		return CallCombine.failed(fmt.Errorf("%d outputs and %d inputs: want 1 to %d of each", len(dsts), len(srcs), driver.MaxOperands))
	}
	w := work{call: CallCombine, reduction: r, n: n, size: t.Size(), dsts: len(dsts)}
	return s.launch(t, w, func(c *context) error { return c.elementwise(dsts, srcs, elementOf(t), n) })
}

func (s *stream) Move(dst, src driver.View, bytes int) error {
	return s.launch(reduceops.TypeOpaque, work{call: callMove, n: bytes, size: 1}, func(c *context) error {
		return c.elementwise([]driver.View{dst}, []driver.View{src}, byteElement, bytes)
	})
}

func (s *stream) Permute(dst driver.View, dstIndex uintptr, src driver.View, srcIndex uintptr, elemSize, n int) error {
	return s.launch(reduceops.TypeOpaque, work{call: CallPermute, n: n, size: elemSize}, func(c *context) error {
		// How far an indexed view reaches is known only when the kernel runs.
		reach := func(index uintptr) int {
			if index == 0 {
				return n
			}
			return 0
		}
		e := element{elemSize, 1}
		if err := cmp.Or(
			c.operand("dst", dst, e, reach(dstIndex)), c.operand("src", src, e, reach(srcIndex)),
			c.optionalIndex("dstIndex", dstIndex, n), c.optionalIndex("srcIndex", srcIndex, n),
		); err != nil {
			return err
		}
		c.counters.moved(c.operands[:1], c.operands[1:2], n*elemSize)
		for i := 2; i < 4; i++ {
			if c.operands[i].region != nil {
				c.counters.read(&c.operands[i], 4*n)
			}
		}
		return nil
	})
}

func (c *context) optionalIndex(name string, index uintptr, n int) error {
	if index == 0 {
		c.operands = append(c.operands, span{})
		return nil
	}
	return c.operand(name, driver.View{Ptr: index}, indexElement, n)
}

func (s *stream) Accumulate(t reduceops.Type, op reduceops.Operator, dst driver.View, src uintptr, groups driver.Groups) error {
	r, err := builtin(CallAccumulate, t, op)
	if err != nil {
		return err
	}
	e, n := elementOf(t), groups.Count
	return s.launch(t, work{call: CallAccumulate, reduction: r, n: n, size: e.size}, func(c *context) error {
		if err := cmp.Or(
			c.operand("dst", dst, e, 0),
			c.operand("src", driver.View{Ptr: src}, e, 0),
			c.operand("targets", driver.View{Ptr: groups.Targets}, indexElement, n),
			c.operand("starts", driver.View{Ptr: groups.Starts}, indexElement, n+1),
			c.operand("members", driver.View{Ptr: groups.Members}, indexElement, 0),
		); err != nil {
			return err
		}
		// What is read of src and members is counted when the kernel runs.
		c.counters.moved(c.operands[:1], c.operands[:1], n*e.size)
		c.counters.read(&c.operands[2], 4*n)
		c.counters.read(&c.operands[3], 4*(n+1))
		return nil
	})
}
