//go:build !nocuda

package cuda

import (
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"

	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/internal/kernels"
	"github.com/gpucomm/gpucomm/reduceops"
)

// builtins holds the library's own kernels, loaded one element type at a time.
type builtins struct {
	loading sync.Mutex
	byType  [math.MaxUint8 + 1]atomic.Pointer[typeKernels]
}

// typeKernels is the content of one module: reductions, or for TypeOpaque, permutations.
type typeKernels struct {
	reductions [reduceops.OpUser]reduction
	permute    [5]*Kernel[only[kernels.PermuteArgs]] // for words of 1, 2, 4, 8 and 16 bytes
}

type reduction struct {
	combine      *Kernel[only[kernels.CombineArgs[uintptr]]]
	combineViews *Kernel[only[kernels.CombineArgs[driver.View]]]
	accumulate   *Kernel[only[kernels.AccumulateArgs]]
}

// only is the parameter list of a kernel that takes one struct.
type only[Args any] struct{ args Args }

func (g *gpu) LoadKernels(t reduceops.Type) error {
	_, err := g.kernelsOf(t)
	return err
}

func (g *gpu) kernelsOf(t reduceops.Type) (*typeKernels, error) {
	slot := &g.builtins.byType[t]
	if loaded := slot.Load(); loaded != nil {
		return loaded, nil
	}
	g.builtins.loading.Lock()
	defer g.builtins.loading.Unlock()
	if slot.Load() == nil {
		loaded, err := g.loadKernels(t)
		if err != nil {
			return nil, fmt.Errorf("loading the kernels for %v: %w", t, err)
		}
		slot.Store(loaded)
	}
	return slot.Load(), nil
}

func (g *gpu) loadKernels(t reduceops.Type) (*typeKernels, error) {
	ptx, err := kernels.PTX(t)
	if err != nil {
		return nil, err
	}
	m, err := g.loadModule(ptx)
	if err != nil {
		return nil, err
	}
	k := new(typeKernels)
	for i := 0; t == reduceops.TypeOpaque && i < len(k.permute); i++ {
		find(m, fmt.Sprint("permute_", 1<<i), &k.permute[i], &err)
	}
	for _, op := range reduceops.Operators() {
		if reduceops.Builtin(t, op) != nil {
			r, suffix := &k.reductions[op], kernels.Suffix(t, op)
			find(m, "combine_"+suffix, &r.combine, &err)
			find(m, "combine_views_"+suffix, &r.combineViews, &err)
			find(m, "accumulate_"+suffix, &r.accumulate, &err)
		}
	}
	if err != nil {
		return nil, errors.Join(err, m.unload())
	}
	return k, nil
}

// find is NewKernel, unless an earlier one has failed.
func find[Params any](m *Module, name string, kernel **Kernel[Params], err *error) {
	if *err == nil {
		*kernel, *err = NewKernel[Params](m, name)
	}
}

func (g *gpu) reductionOf(t reduceops.Type, op reduceops.Operator) (*reduction, error) {
	if reduceops.Builtin(t, op) == nil {
		return nil, fmt.Errorf("cuda: there is no kernel for %v of %v", op, t)
	}
	k, err := g.kernelsOf(t)
	if err != nil {
		return nil, err
	}
	return &k.reductions[op], nil
}

// gridFor returns a grid for that many items. Past a few full waves of blocks, threads take several.
func (g *gpu) gridFor(items int) Grid {
	const blocksPerMultiprocessor = 32
	grid := Cover(items)
	grid.Blocks[0] = min(grid.Blocks[0], blocksPerMultiprocessor*int(g.multiprocessors))
	return grid
}
