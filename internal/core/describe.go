package core

import (
	"errors"
	"fmt"
	"math"

	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// The largest tag and lane.
const (
	MaxTag  = math.MaxInt32
	MaxLane = math.MaxInt32
)

// describe checks op's arguments and turns them into o's untyped descriptor.
func (o *operation) describe(op *Op) error {
	err := o.setDescriptor(op)
	if err == nil && o.call.Flags&transport.OnDevice != 0 {
		err = o.checkWrapped()
	}
	if err != nil {
		return &argumentError{err, o.formatInvalidCall(op)}
	}
	return nil
}

// checkWrapped fails if the owner of wrapped memory has freed it. The operations of a call share their lookups.
func (o *operation) checkWrapped() error {
	var checker *memory.WrapChecker
	if t := o.task; t == nil {
		checker = new(memory.WrapChecker)
	} else if checker = &t.wrapChecker; o.isFirstOnDevice() {
		checker.Reset()
	}
	for r := range o.call.Regions {
		if err := checker.Check(r); err != nil {
			return fmt.Errorf("%s: %w", o.getArgumentName(r), err)
		}
	}
	return nil
}

// isFirstOnDevice reports whether no earlier operation of the call has device memory.
func (o *operation) isFirstOnDevice() bool {
	for _, other := range o.task.operations {
		if other.call.Flags&transport.OnDevice != 0 {
			return other == o
		}
	}
	return true
}

func (o *operation) setDescriptor(op *Op) error {
	c, size := &o.call, len(o.comm.ranks)
	c.Signature = transport.Signature{ElemSize: op.elemSize, Kind: op.kind, Type: op.elemType}
	c.Reduction, c.Rank, c.Size, c.Label, c.Flags, c.All = op.reduction, o.comm.rank, size, nil, 0, 0
	if op.reduction != nil {
		c.Operator = op.reduction.Operator
	}
	o.peer, o.tag = op.rank, op.tag
	switch extra := op.extra.(type) {
	case nil:
	case *Status:
		o.status = extra
	case *Plan:
		o.plan = extra
	case func(*operation) error:
		o.body = extra
		return nil
	case error:
		return extra
	}
	var err error
	switch {
	case op.kind == 0:
		return errors.New("the zero Op is no operation")
	case op.kind == transport.Barrier:
		return nil
	case op.elemSize == 0:
		return errors.New("the element type has no bytes")
	case op.kind.Collective():
		err = o.describeCollective(op)
	case op.kind == transport.Pull || op.kind == transport.Push:
		err = o.describeSparse(op)
	default:
		err = o.describeMessage(op)
	}
	if err == nil {
		c.SetFlags()
	}
	return err
}

func (o *operation) describeMessage(op *Op) error {
	c := &o.call
	c.Src, c.Dst = op.src, op.dst
	c.Count = c.Elements(c.Src.Bytes + c.Dst.Bytes)
	name := "from"
	if op.kind == transport.Send {
		name = "to"
	}
	switch {
	case !op.validPeer(c.Size):
		return fmt.Errorf("%s is %d, but ranks run from 0 to %d", name, op.rank, c.Size-1)
	case op.tag < 0 || op.tag > MaxTag:
		return fmt.Errorf("tag is %d, but tags run from 0 to %d", op.tag, MaxTag)
	}
	return nil
}

func (op *Op) validPeer(size int) bool {
	return NoRank <= op.rank && op.rank < size && (op.rank != AnySource || op.kind != transport.Send)
}

func (o *operation) describeCollective(op *Op) error {
	c, shape := &o.call, op.kind.Shape()
	if uint(op.rank) >= uint(c.Size) {
		return fmt.Errorf("root is %d, but ranks run from 0 to %d", op.rank, c.Size-1)
	}
	c.Root = int32(op.rank)
	sends, receives := c.Sends(c.Rank), c.Receives(c.Rank)
	if shape.IsVector {
		return o.describeVector(op, sends, receives)
	}
	if sends {
		c.Src = op.src
	}
	if receives {
		c.Dst = op.dst
	}
	block := c.Src.Bytes
	switch {
	case shape.SrcSplit && shape.DstSplit:
		if n := c.Elements(block); n%c.Size != 0 {
			return o.lengthError("src has %d elements, which is not a multiple of the %d ranks", n, c.Size)
		}
		block /= c.Size
	case shape.SrcSplit || !sends:
		block = c.Dst.Bytes
	}
	c.Count = c.Elements(block)
	switch src, dst := c.Src.Bytes, c.Dst.Bytes; {
	case sends && src != block*c.SrcBlocks():
		return o.lengthError("src has %d elements, but %d ranks with a dst of %d need %d", c.Elements(src), c.Size, c.Count, c.Size*c.Count)
	case !receives || dst == block*c.DstBlocks():
		return nil
	case shape.DstSplit && !shape.SrcSplit:
		return o.lengthError("dst has %d elements, but %d ranks with a src of %d need %d", c.Elements(dst), c.Size, c.Count, c.Size*c.Count)
	default:
		return o.lengthError("dst has %d elements, but src has %d", c.Elements(dst), c.Elements(src))
	}
}

// lengthError reports an unusable buffer instead, if there is one, as its length is meaningless.
func (o *operation) lengthError(format string, args ...any) error {
	for name, r := range map[string]*memory.Region{"dst": &o.call.Dst, "src": &o.call.Src} {
		if err := r.Mem.Err(); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return fmt.Errorf(format, args...)
}

// describeVector copies the lists, so that the caller may reuse them while the operation runs.
func (o *operation) describeVector(op *Op, sends, receives bool) error {
	c, shape := &o.call, op.kind.Shape()
	switch {
	case sends && shape.SrcSplit && op.src.Bytes != c.Size:
		return fmt.Errorf("src has %d views, but there are %d ranks", op.src.Bytes, c.Size)
	case receives && shape.DstSplit && op.dst.Bytes != c.Size:
		return fmt.Errorf("dst has %d views, but there are %d ranks", op.dst.Bytes, c.Size)
	}
	if sends && shape.SrcSplit {
		c.Srcs = append(c.Srcs, getViews(&op.src)...)
	} else if sends {
		c.Src = op.src
	}
	if receives && shape.DstSplit {
		c.Dsts = append(c.Dsts, getViews(&op.dst)...)
	} else if receives {
		c.Dst = op.dst
	}
	if out, in := o.lengths(c.Rank); in != out {
		return o.lengthError("this rank's own block has %d elements in dst, but %d in src", c.Elements(in), c.Elements(out))
	}
	o.summarize()
	return nil
}

// getArgumentName names a region of o for an error.
func (o *operation) getArgumentName(r *memory.Region) string {
	c := &o.call
	for i := range c.Srcs {
		if r == &c.Srcs[i] {
			return fmt.Sprintf("src[%d]", i)
		}
	}
	for i := range c.Dsts {
		if r == &c.Dsts[i] {
			return fmt.Sprintf("dst[%d]", i)
		}
	}
	switch isDst := r == &c.Dst; {
	case c.Kind == transport.Broadcast:
		return "b"
	case c.Kind == transport.Pull && isDst, c.Kind == transport.Push && !isDst:
		return "copies"
	case o.plan != nil:
		return "owned"
	case isDst:
		return "dst"
	}
	return "src"
}
