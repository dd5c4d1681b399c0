package transport

import "github.com/gpucomm/gpucomm/reduceops"

// Class is a set of operations that a transport takes device pointers for, or does not.
type Class uint8

// The classes.
const (
	PointToPoint Class = iota
	Movement           // collectives that only move data
	Reductions
	// Classes bounds the classes.
	Classes
)

// Class returns the class of k.
func (k Kind) Class() Class {
	switch {
	case k.Shape().Reduces:
		return Reductions
	case k.Collective():
		return Movement
	}
	return PointToPoint
}

// String names the class.
func (c Class) String() string {
	return [Classes]string{"point-to-point", "data movement", "reductions"}[c]
}

// Capabilities says what a transport can do with device memory. All ranks have the same.
type Capabilities struct {
	Name string
	// Refuses has, for each class that must not be given device pointers, the reason.
	Refuses [Classes]string
	// Maps is true if ranks map each other's device memory and run the library's own kernels on it.
	// Otherwise the pointers go to an engine, which takes only contiguous memory.
	Maps bool
	// NeedsExportable is true if that engine may fail on memory that CUDA IPC cannot export.
	NeedsExportable bool
	// NCCL, unless it is nil, takes the operations that it can before this transport does.
	NCCL *Capabilities
	// Reduces reports whether that engine runs a reduction, and computes it rightly.
	Reduces func(Kind, reduceops.Type, reduceops.Operator) bool
}

// Refuse keeps device pointers from a class, unless they are kept from it already.
func (c *Capabilities) Refuse(class Class, why string) {
	if c.Refuses[class] == "" {
		flag := [Classes]string{"NO_GPU_POINT_TO_POINT", "NO_GPU_COLLECTIVES", "NO_GPU_REDUCE_OPS"}[class]
		c.Refuses[class] = flag + ": " + why
	}
}
