package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// checkBytes has a size that is inline in the header, one that needs a rendezvous, and one of several chunks.
var checkBytes = []int{100, 3 * transport.EagerBytes, 5 * transport.SlotBytes}

// checkCases returns the same cases on every rank.
func checkCases(ranks int, hostOnly bool, seed uint64) (cases []conformance.Case) {
	rng := rand.New(rand.NewPCG(seed, 0))
	memories := [][]conformance.Memory{{conformance.Slice}, {conformance.AllocHost}}
	if !hostOnly {
		memories = append(memories, []conformance.Memory{conformance.Device})
	}
	if !hostOnly && ranks > 1 {
		memories = append(memories, []conformance.Memory{conformance.Device, conformance.Slice})
	}
	for _, memory := range memories {
		draw := func(operation, typ string, bytes int) conformance.Case {
			k := conformance.Draw(rng, ranks, 0)
			k.Operation, k.Memory, k.Type, k.Operator = operation, memory, typ, ""
			k.Prepared, k.MixedVerbs = false, false
			k.Count = max(bytes/conformance.ElementSize(typ), 2) + 1
			return k
		}
		for _, operation := range conformance.Operations {
			for _, verb := range []conformance.Verb{conformance.Do, conformance.Start, conformance.Enqueue} {
				for i, bytes := range checkBytes {
					if operation == "Barrier" && (i > 0 || memory[0] != conformance.Slice) {
						continue // it has no buffers
					}
					// Every rank works out what all the others hold, so a large job takes smaller blocks.
					k := draw(operation, "float32", bytes/max(ranks/2, 1))
					k.Verb, k.Strided = verb, i == int(verb+1)%3 && k.Strided
					cases = append(cases, k)
					// Each verb is prepared at one size. The smallest size also mixes the verbs.
					if conformance.CanPrepare(operation) && i == int(verb)%len(checkBytes) {
						k.Prepared = true
						cases = append(cases, k)
					}
					if conformance.CanPrepare(operation) && i == 0 && verb == conformance.Enqueue {
						k.Prepared, k.MixedVerbs = true, true
						cases = append(cases, k)
					}
				}
			}
		}
		for _, typ := range conformance.Types {
			for _, operator := range conformance.Operators(typ) {
				k := draw("AllReduce", typ, 2000)
				k.Operator, k.Strided = operator, false
				cases = append(cases, k)
			}
		}
	}
	return cases
}

func usesDevice(k conformance.Case) bool { return slices.Contains(k.Memory, conformance.Device) }

// findings is what one rank saw.
type findings struct {
	Location     rankLocation
	Cases, Wrong int
	Routes       []routeTally
	Failures     []string
}

// run goes on after a wrong result, and stops at an error.
func (f *findings) run(ctx context.Context, c *comm.Comm, cases []conformance.Case) error {
	if f.Location.NoDevice != "" {
		return errors.New(f.Location.NoDevice + "; or leave device memory out with --host-only")
	}
	for _, k := range cases {
		if err := f.runCase(ctx, c, k); err != nil {
			return fmt.Errorf("%v: %w", k, err)
		}
		f.Cases++
	}
	return nil
}

func (f *findings) runCase(ctx context.Context, c *comm.Comm, k conformance.Case) (err error) {
	trial, err := k.Prepare(ctx, c)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, trial.Free()) }()
	before := c.Stats()
	wrongResult, err := trial.RunAndVerify(ctx)
	if err != nil {
		return err
	}
	taken := describeRoute(k, trial.GetRouteTaken(before))
	if c.Rank()%len(k.Memory) == 0 { // in a mix, the route of interest is the device's
		tallyOf(&f.Routes, taken).Cases++
	}
	if wrongResult != nil {
		if f.Wrong++; len(f.Failures) < maxListed {
			f.Failures = append(f.Failures, fmt.Sprintf("rank %d, %s over %s, %v: %v", c.Rank(), taken.Route, taken.Transport, k, wrongResult))
		}
	}
	return nil
}

type routeTaken struct {
	Memory    string `json:"memory"`
	Class     string `json:"class"`
	Route     string `json:"route"`
	Transport string `json:"transport"`
	Reason    string `json:"reason"`
}

type routeTally struct {
	routeTaken
	Cases int `json:"cases"`
}

func tallyOf(tallies *[]routeTally, route routeTaken) *routeTally {
	i := slices.IndexFunc(*tallies, func(t routeTally) bool { return t.routeTaken == route })
	if i < 0 {
		i, *tallies = len(*tallies), append(*tallies, routeTally{routeTaken: route})
	}
	return &(*tallies)[i]
}

// memoryNames follows [conformance.Memory].
var memoryNames = []string{"slice", "allochost", "device", mixed}

const mixed = "mixed"

// describeRoute returns the report's row for a case that took route.
func describeRoute(k conformance.Case, route comm.Route) routeTaken {
	taken := routeTaken{Memory: memoryNames[k.Memory[0]], Route: "host", Transport: route.Transport, Reason: route.Reason}
	kind := transport.Send
	for other := range transport.Kinds {
		if other.String() == k.Operation {
			kind = other
		}
	}
	taken.Class = kind.Class().String()
	if route.Staged {
		taken.Route = "staged"
	} else if route.Direct {
		taken.Route = "direct"
	}
	switch {
	case len(k.Memory) > 1 && route.Staged:
		taken.Memory, taken.Reason = mixed, "some ranks pass device memory and some host memory"
	case len(k.Memory) > 1:
		taken.Memory, taken.Reason = mixed, "the ranks that exchange data have the same kind of memory"
	}
	return taken
}
