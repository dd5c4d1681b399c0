// Package conformance runs any operation on made-up inputs, and checks every byte of its buffers, guard
// cells included, against a serial oracle. Tests, gpucomm check and gpucomm bench share it.
package conformance

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"math/rand/v2"

	"github.com/gpucomm/gpucomm/comm"
)

// Memory is a kind of buffer.
type Memory uint8

// The kinds of memory.
const (
	Slice Memory = iota
	AllocHost
	Device
)

// String returns slice, host or device.
func (m Memory) String() string { return [...]string{"slice", "host", "device"}[m] }

// Verb is a way to run an operation.
type Verb uint8

// The verbs. Start is followed by Wait, and Enqueue by Flush.
const (
	Do Verb = iota
	Start
	Enqueue
)

// String returns do, start or enqueue.
func (v Verb) String() string { return [...]string{"do", "start", "enqueue"}[v] }

// Case is one operation with its arguments. All ranks must have the same, apart from the Verb.
type Case struct {
	Operation string // one of [Operations]
	Type      string // one of [Types]; float32 if empty
	Operator  string // one of [Operators] of the type; the first if empty
	// Count is the elements of a block. The blocks of a V form have from half as many to as many, or none.
	Count  int
	Root   int
	Memory []Memory // rank r uses Memory[r%len]; slices if empty
	Verb   Verb

	// Prepared runs the operations through Comm.Prepare, where they can be: see [CanPrepare].
	Prepared bool
	// MixedVerbs makes the verb differ by rank and by run, starting from Verb.
	MixedVerbs bool

	Even      bool // every block of a V form has Count elements
	Ghosts    bool // a plan names only other ranks, in rank order
	PingPong  bool // [Trial.NewCall] passes one message of SendRecv around the ring, from rank 0
	Strided   bool // with another width and stride on each side and rank
	Width     int  // of strided views, in elements, where it is not to vary
	InPlace   bool // where the operation has such a form
	Unaligned bool // buffers start an odd number of elements past a cache line
	// Rounding makes floating-point results depend on the order of the operands, which must then be
	// rank order. Without it any order gives the same.
	Rounding bool
	Seed     uint64
}

// String describes the case in a line.
func (k Case) String() string {
	type fields Case
	return fmt.Sprintf("%+v", fields(k))
}

// Check runs the case on this rank, verifies it, and returns the route that Explain gave.
func (k Case) Check(ctx context.Context, c *comm.Comm) (comm.Route, error) {
	t, err := k.Prepare(ctx, c)
	if err != nil {
		return comm.Route{}, err
	}
	route := t.Route()
	wrongResult, err := t.RunAndVerify(ctx)
	return route, errors.Join(wrongResult, err, t.Free())
}

// Draw returns a random case for size ranks, whose buffers hold at most about maxBytes each. Lengths
// gather around powers of two, where chunks end and algorithms change.
func Draw(rng *rand.Rand, size, maxBytes int) Case {
	k := Case{
		Operation: pick(rng, Operations), Type: pick(rng, Types), Root: rng.IntN(size), Verb: Verb(rng.IntN(3)),
		Strided: rng.IntN(3) == 0, InPlace: rng.IntN(3) == 0, Unaligned: rng.IntN(2) == 0, Seed: rng.Uint64(),
	}
	k.Operator = pick(rng, Operators(k.Type))
	preparation := k.random(forPreparation, 0, 0)
	k.Prepared = CanPrepare(k.Operation) && preparation.IntN(4) == 0
	k.MixedVerbs = k.Prepared && preparation.IntN(2) == 0
	k.Memory = []Memory{Memory(rng.IntN(3))}
	for rng.IntN(4) == 0 {
		k.Memory = append(k.Memory, Memory(rng.IntN(3)))
	}
	if shape := shapes[k.Operation]; shape.srcSplit || shape.dstSplit || shape.sparse {
		maxBytes /= size
	}
	bytes := 1 << rng.IntN(bits.Len(uint(max(maxBytes, 1))))
	if rng.IntN(2) == 0 {
		bytes -= rng.IntN(bytes/2 + 1)
	}
	k.Count = max(bytes/ElementSize(k.Type)+rng.IntN(3)-1, 0)
	return k
}

func pick[T any](rng *rand.Rand, from []T) T { return from[rng.IntN(len(from))] }

// random returns the generator for one purpose, which every rank can make for any other.
func (k *Case) random(purpose, a, b int) *rand.Rand {
	return rand.New(rand.NewPCG(k.Seed, (uint64(purpose)<<56|uint64(a)<<28|uint64(b))*0x9e3779b97f4a7c15))
}

// The purposes of random numbers.
const (
	forValues = iota
	forLengths
	forLayout
	forIndices
	forPreparation
)

// Series checks n random cases on this rank, and returns the first failure. All ranks must give the
// same arguments. Unless it is nil, adjust may change each case, and seen is told of its route.
func Series(ctx context.Context, c *comm.Comm, seed uint64, n, maxBytes int, adjust func(*Case), seen func(Case, comm.Route)) error {
	rng := rand.New(rand.NewPCG(seed, uint64(c.Size())))
	for range n {
		k := Draw(rng, c.Size(), maxBytes)
		if adjust != nil {
			adjust(&k)
		}
		route, err := k.Check(ctx, c)
		if err != nil {
			return fmt.Errorf("%v: %w", k, err)
		}
		if seen != nil {
			seen(k, route)
		}
	}
	return nil
}
