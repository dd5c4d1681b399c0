package comm_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"maps"
	"sync"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/reduceops"
)

// A program joins the job of whichever launcher started it. Alone, it is a world of one.
func ExampleJoin() {
	c, err := comm.Join(context.Background())
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	fmt.Println("rank", c.Rank(), "of", c.Size())
	// Output: rank 0 of 1
}

func ExampleAllReduce() {
	err := comm.Run(context.Background(), 4, func(ctx context.Context, c *comm.Comm) error {
		x := []float32{1, float32(c.Rank())}
		err := c.Do(ctx, comm.AllReduce(buffer.Of(x), buffer.Of(x), reduceops.Sum))
		if c.Rank() == 0 {
			fmt.Println(x)
		}
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
	// Output: [4 6]
}

// Each rank passes a value to its right. The two operations progress together, so no order is needed.
func ExampleComm_Do() {
	got := make([]int, 3)
	err := comm.Run(context.Background(), 3, func(ctx context.Context, c *comm.Comm) error {
		rank, size := c.Rank(), c.Size()
		return c.Do(ctx,
			comm.Send(buffer.Of([]int{10 * rank}), (rank+1)%size, 0),
			comm.Recv(buffer.Of(got[rank:rank+1]), (rank+size-1)%size, 0))
	})
	fmt.Println(got, err)
	// Output: [20 0 10] <nil>
}

func ExampleComm_Start() {
	steps := []float64{0.5, 0.125, 0.25}
	err := comm.Run(context.Background(), 3, func(ctx context.Context, c *comm.Comm) error {
		dt := buffer.Of(steps[c.Rank() : c.Rank()+1])
		least := c.Start(ctx, comm.AllReduce(dt, dt, reduceops.Min))
		// Work that does not need dt goes here.
		return least.Wait()
	})
	fmt.Println(steps, err)
	// Output: [0.125 0.125 0.125] <nil>
}

// The copy back follows the sum on the stream. Without WithBackend this runs on real GPUs.
func ExampleComm_Enqueue() {
	values := []float32{1, 2}
	err := comm.Run(context.Background(), 2, func(ctx context.Context, c *comm.Comm) error {
		gpu, err := c.Device()
		if err != nil {
			return err
		}
		defer gpu.Close()
		defer c.Close()
		stream, err := gpu.NewStream()
		if err != nil {
			return err
		}
		x, err := buffer.Alloc[float32](stream, 1)
		if err != nil {
			return err
		}
		defer x.Free()
		mine := buffer.Of(values[c.Rank() : c.Rank()+1])
		return errors.Join(
			buffer.Copy(x, mine),
			c.Enqueue(ctx, comm.AllReduce(x, x, reduceops.Sum)),
			buffer.Copy(mine, x),
			c.Flush(ctx))
	}, comm.WithBackend(comm.BackendSim))
	fmt.Println(values, err)
	// Output: [3 3] <nil>
}

func ExampleComm_Explain() {
	c, err := comm.Join(context.Background(), comm.WithBackend(comm.BackendSim), comm.WithGPUAware(comm.AwareNoReduceOps))
	if err != nil {
		log.Fatal(err)
	}
	gpu, _ := c.Device()
	defer gpu.Close()
	defer c.Close()
	stream, _ := gpu.NewStream()
	x, _ := buffer.Alloc[float32](stream, 1000)
	defer x.Free()

	fmt.Println(c.Explain(comm.Broadcast(x, 0)))
	fmt.Println(c.Explain(comm.AllReduce(x, x, reduceops.Sum)))
	// Output:
	// direct over shm (ranks map each other's device memory)
	// staged over shm (NO_GPU_REDUCE_OPS: GPUCOMM_GPU_AWARE=no_reduce_ops)
}

// Six ranks form a grid of two rows, and sum their ranks along each.
func ExampleComm_Split() {
	sums := make([]int, 6)
	err := comm.Run(context.Background(), 6, func(ctx context.Context, c *comm.Comm) error {
		row, err := c.Split(ctx, c.Rank()/3, 0)
		if err != nil {
			return err
		}
		defer row.Close()
		sums[c.Rank()], err = comm.Combine(ctx, row, c.Rank(), reduceops.Sum)
		return err
	})
	fmt.Println(sums, err)
	// Output: [3 3 3 12 12 12] <nil>
}

// With a lane each, goroutines may call their collectives in any order.
func ExampleComm_Lane() {
	var sums [2][3]int
	err := comm.Run(context.Background(), 2, func(ctx context.Context, c *comm.Comm) error {
		var workers sync.WaitGroup
		var errs [3]error
		for k := range 3 {
			workers.Go(func() { sums[c.Rank()][k], errs[k] = comm.Combine(ctx, c.Lane(k), k, reduceops.Sum) })
		}
		workers.Wait()
		return errors.Join(errs[:]...)
	})
	fmt.Println(sums, err)
	// Output: [[0 2 4] [0 2 4]] <nil>
}

func ExampleRecvUpTo() {
	room, status := make([]byte, 100), comm.Status{}
	err := comm.Run(context.Background(), 2, func(ctx context.Context, c *comm.Comm) error {
		if c.Rank() == 1 {
			return c.Do(ctx, comm.Send(buffer.Of([]byte("hello")), 0, 7))
		}
		return c.Do(ctx, comm.RecvUpTo(buffer.Of(room), comm.AnySource, 7, &status))
	})
	fmt.Println(string(room[:status.Len]), "from rank", status.Source, err)
	// Output: hello from rank 1 <nil>
}

func ExampleFold() {
	err := comm.Run(context.Background(), 3, func(ctx context.Context, c *comm.Comm) error {
		mine := map[string]int{fmt.Sprint("part", c.Rank()): c.Rank()}
		all, err := comm.Fold(ctx, c, mine, func(a, b map[string]int) map[string]int {
			maps.Copy(a, b)
			return a
		})
		if c.Rank() == 0 {
			fmt.Println(all)
		}
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
	// Output: map[part0:0 part1:1 part2:2]
}

// Ranks that disagree get an error that names both calls.
func Example_mismatch() {
	err := comm.Run(context.Background(), 2, func(ctx context.Context, c *comm.Comm) error {
		x := buffer.Of(make([]float32, 100*(1+c.Rank())))
		return c.Do(ctx, comm.AllReduce(x, x, reduceops.Sum))
	})
	fmt.Println(errors.Is(err, comm.ErrMismatch))
	// Output: true
}

func ExampleComm_Prepare() {
	err := comm.Run(context.Background(), 3, func(ctx context.Context, c *comm.Comm) error {
		residual := []float64{float64(c.Rank() + 1)}
		worst := []float64{0}
		reduction, err := c.Prepare(ctx, comm.AllReduce(buffer.Of(worst), buffer.Of(residual), reduceops.Max))
		if err != nil {
			return err
		}
		defer reduction.Close()
		for range 3 {
			residual[0] /= 2
			if err := c.Do(ctx, reduction.Op()); err != nil {
				return err
			}
		}
		if c.Rank() == 0 {
			fmt.Println(worst)
		}
		return nil
	})
	fmt.Println(err)
	// Output:
	// [0.375]
	// <nil>
}
