// Command cg is the conjugate-gradient program of the NAS Parallel Benchmarks. Ranks own blocks of
// rows, and fetch the ghosts of a vector with Pull. With -device all vectors and scalars stay on the
// GPU, and the inner loop only queues work.
//
//	gpucomm run -n 4 cg -class A -device
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"math"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/examples/internal/kernel"
	"github.com/gpucomm/gpucomm/reduceops"
)

type class struct {
	n, nonzeros, iterations int
	shift                   float64
	zeta                    float64 // 0 if there is no value to check against
}

var classes = map[string]class{
	"S": {1400, 7, 15, 10, 8.5971775078648},
	"W": {7000, 8, 15, 12, 0},
	"A": {14000, 11, 15, 20, 17.130235054029},
}

func main() {
	name := flag.String("class", "S", "the size of the problem: S, W or A")
	onDevice := flag.Bool("device", false, "keep the vectors on the GPU")
	flag.Parse()
	k, ok := classes[strings.ToUpper(*name)]
	if !ok {
		log.Fatalf("-class is %q, but must be S, W or A", *name)
	}
	ctx := context.Background()
	c, err := comm.Join(ctx)
	if err == nil {
		err = errors.Join(run(ctx, c, os.Stdout, k, *onDevice), c.Close())
	}
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, c *comm.Comm, out io.Writer, k class, onDevice bool) error {
	zeta, stepTime, err := solve(ctx, c, k, onDevice)
	if err != nil {
		return err
	}
	if c.Rank() != 0 {
		out = io.Discard
	}
	if _, err := fmt.Fprintf(out, "step %v\nzeta %v\n", stepTime, zeta); err != nil || k.zeta == 0 {
		return err
	}
	if !(math.Abs(zeta/k.zeta-1) <= 1e-10) {
		return fmt.Errorf("zeta is %v, but should be %v", zeta, k.zeta)
	}
	_, err = fmt.Fprintln(out, "verified")
	return err
}

type vector = buffer.Buffer[float64]

const stepCount = 25 // of the inner loop

// solve also returns the time of a step of the inner loop, in the fastest iteration.
func solve(ctx context.Context, c *comm.Comm, k class, onDevice bool) (zeta float64, stepTime time.Duration, err error) {
	a := newMatrix(c, k)
	plan, err := c.Plan(ctx, a.rows, a.ghosts)
	if err != nil {
		return 0, 0, err
	}
	on := new(kernel.Runner)
	if onDevice {
		on = kernel.OnGPU(c, ptx)
	}
	defer on.Close()
	filled := func(n int, value float64) vector { return kernel.Upload(on, slices.Repeat([]float64{value}, n)) }
	n := a.rows
	x, z, r, q, zero, extended := filled(n, 1), filled(n, 0), filled(n, 0), filled(n, 0), filled(n, 0), filled(n+len(a.ghosts), 0)
	p, ghosts := extended.Slice(0, n), extended.Slice(n, extended.Len())
	rho, next, pq, one, parts := filled(1, 0), filled(1, 0), filled(1, 0), filled(1, 1), filled(256, 0)
	ap := multiplyArgs{
		kernel.Of(q), kernel.Of(extended), kernel.Of(kernel.Upload(on, a.values)),
		kernel.Of(kernel.Upload(on, a.starts)), kernel.Of(kernel.Upload(on, a.columns)),
	}
	multiply, update := kernel.Define(on, "multiply", multiply), kernel.Define(on, "update", update)
	dots, total := kernel.Define(on, "dots", dots), kernel.Define(on, "total", total)
	if err := on.Err(); err != nil {
		return 0, 0, err
	}

	// On host memory Enqueue is Do, so the same code serves both.
	dot := func(out, x, y vector) error {
		return errors.Join(
			dots(parts.Len(), dotsArgs{kernel.Of(parts), kernel.Of(x), kernel.Of(y)}),
			total(1, totalArgs{kernel.Of(out), kernel.Of(parts)}),
			c.Enqueue(ctx, comm.AllReduce(out, out, reduceops.Sum)))
	}
	add := func(out, x vector, factor float64, above, below, y vector) error {
		return update(n, updateArgs{kernel.Of(out), kernel.Of(x), kernel.Of(y), kernel.Of(above), kernel.Of(below), factor})
	}
	stepTime = math.MaxInt64
	for range k.iterations {
		start := time.Now()
		err := errors.Join(buffer.Copy(z, zero), buffer.Copy(r, x), buffer.Copy(p, x), dot(rho, r, r))
		for step := 0; step < stepCount && err == nil; step++ {
			err = errors.Join(
				c.Enqueue(ctx, comm.Pull(ghosts, p, plan)),
				multiply(n, ap), // q = Ap
				dot(pq, p, q),
				add(z, z, +1, rho, pq, p), // z += ρ/(p·q) p
				add(r, r, -1, rho, pq, q),
				dot(next, r, r),
				add(p, r, +1, next, rho, p))
			rho, next = next, rho
		}
		xz, zz := []float64{0}, []float64{0}
		if err == nil {
			err = errors.Join(dot(rho, x, z), dot(next, z, z), c.Flush(ctx), buffer.Copy(buffer.Of(xz), rho), buffer.Copy(buffer.Of(zz), next))
		}
		if err == nil {
			err = add(x, zero, 1/math.Sqrt(zz[0]), one, one, z)
		}
		if err != nil {
			return 0, 0, err
		}
		zeta, stepTime = k.shift+1/xz[0], min(stepTime, time.Since(start)/stepCount)
	}
	return zeta, stepTime, nil
}
