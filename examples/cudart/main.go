// Command cudart sums memory from cudaMalloc over all ranks, in order with a stream of the CUDA
// runtime. Those are what users of cuBLAS hold. It needs a GPU and the runtime's library.
//
//	gpucomm run -n 2 cudart -library libcudart.so.12
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"slices"

	"github.com/ebitengine/purego"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/device/cuda"
	"github.com/gpucomm/gpucomm/reduceops"
)

// The runtime's functions. A program with cgo calls C.cudaMalloc and so on.
var (
	cudaMalloc        func(ptr *uintptr, bytes int) status
	cudaFree          func(ptr uintptr) status
	cudaStreamCreate  func(stream *uintptr) status
	cudaStreamDestroy func(stream uintptr) status
	cudaMemsetAsync   func(ptr uintptr, value int32, bytes int, stream uintptr) status
)

type status int32

func (s status) err() error {
	if s == 0 {
		return nil
	}
	return fmt.Errorf("the CUDA runtime failed with error %d", s)
}

func load(path string) error {
	library, err := purego.Dlopen(path, purego.RTLD_NOW)
	if err != nil {
		return err
	}
	purego.RegisterLibFunc(&cudaMalloc, library, "cudaMalloc")
	purego.RegisterLibFunc(&cudaFree, library, "cudaFree")
	purego.RegisterLibFunc(&cudaStreamCreate, library, "cudaStreamCreate")
	purego.RegisterLibFunc(&cudaStreamDestroy, library, "cudaStreamDestroy")
	purego.RegisterLibFunc(&cudaMemsetAsync, library, "cudaMemsetAsync")
	return nil
}

func main() {
	path := flag.String("library", "libcudart.so", "the CUDA runtime's library")
	flag.Parse()
	if err := load(*path); err != nil {
		log.Fatal(err)
	}
	ctx := context.Background()
	c, err := comm.Join(ctx)
	if err == nil {
		err = errors.Join(run(ctx, c, os.Stdout), c.Close())
	}
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, c *comm.Comm, out io.Writer) (err error) {
	dev, err := c.Device()
	if err != nil {
		return err
	}
	// In place of cudaSetDevice: the runtime works on the context that is current on the thread.
	release, err := cuda.Bind(dev)
	if err != nil {
		return err
	}
	defer release()

	const n = 1000
	var ptr, stream uintptr
	if err := errors.Join(cudaMalloc(&ptr, 8*n).err(), cudaStreamCreate(&stream).err()); err != nil {
		return err
	}
	defer cudaStreamDestroy(stream)

	s, err := cuda.WrapStream(dev, stream)
	if err != nil {
		return err
	}
	defer s.Close()
	x, err := buffer.Wrap[uint64](s, ptr, n, nil)
	if err != nil {
		return err
	}
	defer func() {
		// CUDA forbids freeing memory that another rank still maps.
		if freeErr := x.FreeAndWait(ctx); freeErr != nil {
			err = errors.Join(err, freeErr)
		} else {
			err = errors.Join(err, cudaFree(ptr).err())
		}
	}()

	// The sum follows the runtime's work on the stream, as it would a call of cuBLAS, with no wait between.
	sum, got := comm.AllReduce(x, x, reduceops.Sum), make([]uint64, n)
	if err := errors.Join(
		cudaMemsetAsync(ptr, 1, 8*n, stream).err(),
		c.Enqueue(ctx, sum),
		c.Flush(ctx),
		buffer.Copy(buffer.Of(got), x),
	); err != nil {
		return err
	}

	want := 0x0101010101010101 * uint64(c.Size())
	if i := slices.IndexFunc(got, func(value uint64) bool { return value != want }); i >= 0 {
		return fmt.Errorf("sum %d is %#x, but should be %#x", i, got[i], want)
	}
	if c.Rank() != 0 {
		return nil
	}
	_, err = fmt.Fprintf(out, "every sum is %#x, %v\nverified\n", got[0], c.Explain(sum))
	return err
}
