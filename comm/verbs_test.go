package comm_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/heap"
	"github.com/gpucomm/gpucomm/reduceops"
)

func TestMessagesMatchByTagAndInOrder(t *testing.T) {
	for _, n := range []int{1, 20_000} {
		onRanks(t, 2, func(ctx context.Context, c *comm.Comm) (err error) {
			if c.Rank() == 0 {
				return c.Do(ctx, comm.Send(buffer.Of(counting(n, 1)), 1, 1), comm.Send(buffer.Of(counting(n, 2)), 1, 1),
					comm.Send(buffer.Of(counting(n, 3)), 1, comm.MaxTag))
			}
			for _, next := range [][2]int{{comm.MaxTag, 3}, {1, 1}, {1, 2}} {
				got := make([]int32, n)
				err = errors.Join(err, c.Do(ctx, comm.Recv(buffer.Of(got), 0, next[0])))
				assert.Equal(t, counting(n, int32(next[1])), got)
			}
			return err
		})
	}
}

func TestAnySourceAndNoRank(t *testing.T) {
	onRanks(t, 4, func(ctx context.Context, c *comm.Comm) error {
		got, status := counting(5, 100), comm.Status{Len: 9}
		err := c.Do(ctx, comm.Send(buffer.Of(got), comm.NoRank, 0), comm.RecvUpTo(buffer.Of(got), comm.NoRank, 0, &status))
		assert.Equal(t, comm.Status{Source: comm.NoRank}, status)
		assert.Equal(t, counting(5, 100), got)
		sent := c.Start(ctx, comm.Send(buffer.Of(counting(c.Rank()+1, 0)), 2, 8))
		if c.Rank() == 2 {
			var sources []int
			for range 4 {
				err = errors.Join(err, c.Do(ctx, comm.RecvUpTo(buffer.Of(got), comm.AnySource, 8, &status)))
				assert.Equal(t, counting(status.Source+1, 0), got[:status.Len])
				sources = append(sources, status.Source)
			}
			assert.ElementsMatch(t, []int{0, 1, 2, 3}, sources)
			assert.EqualValues(t, 104, got[4])
		}
		return errors.Join(err, sent.Wait())
	})
}

func TestManyPendingReceives(t *testing.T) {
	n := scaled(4000)
	onRanks(t, 2, func(ctx context.Context, c *comm.Comm) (err error) {
		got, requests := make([]int32, n), []*comm.Request{}
		if c.Rank() == 1 {
			for tag := range n {
				requests = append(requests, c.Start(ctx, comm.Recv(buffer.Of(got[tag:tag+1]), 0, tag)))
			}
			defer assert.Equal(t, counting(n, 0), got)
		}
		if err = c.Do(ctx, comm.Barrier()); c.Rank() == 0 {
			for _, tag := range rand.New(rand.NewPCG(1, 1)).Perm(n) {
				err = errors.Join(err, c.Do(ctx, comm.Send(buffer.Of([]int32{int32(tag)}), 1, tag)))
			}
		}
		for _, r := range requests {
			err = errors.Join(err, r.Wait())
		}
		return err
	})
}

// Each rank groups the same sequence of operations in its own way, and waits for them in its own order.
func TestRanksGroupAndWaitDifferently(t *testing.T) {
	onRanks(t, 4, func(ctx context.Context, c *comm.Comm) (err error) {
		shared, own := rand.New(rand.NewPCG(2, 0)), rand.New(rand.NewPCG(3, uint64(c.Rank())))
		var trials []*conformance.Trial
		for range scaled(200) {
			k := conformance.Draw(shared, c.Size(), 128<<10)
			trial, err := k.Prepare(ctx, c)
			if err != nil {
				return err
			}
			trials = append(trials, trial)
		}
		var requests []*comm.Request
		var ops []comm.Op
		for i, trial := range trials {
			if ops = append(ops, trial.Ops(trial.Root)...); own.IntN(2) == 0 && i < len(trials)-1 {
				continue
			}
			if own.IntN(4) == 0 {
				err = errors.Join(err, c.Do(ctx, ops...))
			} else {
				requests = append(requests, c.Start(ctx, ops...))
			}
			ops = nil
		}
		for _, i := range own.Perm(len(requests)) {
			if i%2 == 0 {
				<-requests[i].Done()
			}
			err = errors.Join(err, requests[i].Wait(), requests[i].Wait())
		}
		for _, trial := range trials {
			assert.NoError(t, trial.Verify(), trial.Case)
			err = errors.Join(err, trial.Free())
		}
		return err
	}, comm.WithBackend(comm.BackendSim))
}

// Rank 1 cannot finish, and so end rank 0's computation, unless rank 0's operations advance without it.
func TestStartAdvancesBesideABusyCaller(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	for _, n := range []int{1, 50_000} {
		var finished atomic.Bool
		onRanks(t, 2, func(ctx context.Context, c *comm.Comm) error {
			x := counting(n, 0)
			ops := []comm.Op{comm.AllReduce(buffer.Of(x), buffer.Of(x), reduceops.Max), comm.Barrier()}
			if c.Rank() == 1 {
				defer finished.Store(true)
				return c.Do(ctx, ops...)
			}
			request := c.Start(ctx, ops...)
			for !finished.Load() && ctx.Err() == nil {
				continue
			}
			return errors.Join(ctx.Err(), request.Wait())
		})
	}
}

// unordered keeps a case from Enqueue, which needs one order across lanes and communicators.
func unordered(k *conformance.Case) {
	inRankOrder(k)
	k.Verb = min(k.Verb, conformance.Start)
}

func TestLanesRunInAnyOrder(t *testing.T) {
	onRanks(t, 3, func(ctx context.Context, c *comm.Comm) error {
		var tasks sync.WaitGroup
		for _, k := range rand.New(rand.NewPCG(4, uint64(c.Rank()))).Perm(12) {
			lane := c.Lane(k * (comm.MaxLane / 11))
			tasks.Go(func() {
				assert.NoError(t, conformance.Series(ctx, lane, uint64(k), scaled(12), 256<<10, unordered, nil))
			})
		}
		tasks.Wait()
		return nil
	}, comm.WithBackend(comm.BackendSim), comm.WithStagingLimit(1<<20))
}

func TestRowsAndColumnsWorkAtOnce(t *testing.T) {
	onRanks(t, 6, func(ctx context.Context, c *comm.Comm) error {
		row, err := c.Split(ctx, c.Rank()/3, -c.Rank())
		if err != nil {
			return err
		}
		column, err := c.Split(ctx, c.Rank()%3, 0)
		if err != nil {
			return err
		}
		assert.Equal(t, []int{2 - c.Rank()%3, 3, c.Rank() / 3, 2}, []int{row.Rank(), row.Size(), column.Rank(), column.Size()})
		var tasks sync.WaitGroup
		for part, want := range map[*comm.Comm]int{row: 3 + c.Rank()/3*9, column: 3 + c.Rank()%3*2} {
			tasks.Go(func() {
				total, err := comm.Combine(ctx, part, c.Rank(), reduceops.Sum)
				assert.Equal(t, want, total)
				assert.NoError(t, errors.Join(err, conformance.Series(ctx, part, 5, scaled(40), 256<<10, unordered, nil), part.Close()))
			})
		}
		tasks.Wait()
		odd, err := c.Split(ctx, c.Rank()%2-1, 0)
		assert.Equal(t, c.Rank()%2 == 0, odd == nil)
		return err
	}, comm.WithBackend(comm.BackendSim))
}

func TestDoOnHostMemoryAllocatesNothing(t *testing.T) {
	const runs = 20
	onRanks(t, 3, func(ctx context.Context, c *comm.Comm) error {
		for _, operation := range conformance.Operations {
			for i, count := range []int{2, 1000, 30_000, 2, 1000, 30_000} {
				k := conformance.Case{Operation: operation, Count: count, Strided: i%2 == 1, Memory: []conformance.Memory{conformance.Memory(i / 3)}}
				trial, err := k.Prepare(ctx, c)
				if err != nil {
					return err
				}
				// The barrier keeps a sender from running ahead, which makes its receiver's queue grow.
				ops := trial.Ops(0)
				run := func() { err = errors.Join(err, c.Do(ctx, ops...), c.Do(ctx, comm.Barrier())) }
				if c.Rank() == 0 { // which counts the allocations of all ranks
					assert.Zero(t, testing.AllocsPerRun(runs, run), k)
				} else {
					for range runs + 1 {
						run()
					}
				}
				if err = errors.Join(err, c.Do(ctx, comm.Barrier()), trial.Free()); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

// Nobody waits for the receives until the sender has finished, which it can only if they advance.
func TestStartedReceivesAdvanceAndEndUnattended(t *testing.T) {
	const n = 1000
	var sent atomic.Bool
	onRanks(t, 2, func(ctx context.Context, c *comm.Comm) (err error) {
		got := make([]int32, n)
		if c.Rank() == 0 {
			for tag := 0; tag < n; tag += 2 {
				err = errors.Join(err, c.Do(ctx, comm.Send(buffer.Of([]int32{int32(tag)}), 1, tag)))
			}
			sent.Store(true)
			return errors.Join(err, c.Do(ctx, comm.Barrier()))
		}
		doomed, cancel := context.WithCancel(ctx)
		defer cancel()
		cell, err := buffer.AllocHost[int32](n)
		if err != nil {
			return err
		}
		var requests []*comm.Request
		for tag := 0; tag < n; tag += 2 {
			requests = append(requests, c.Start(ctx, comm.Recv(buffer.Of(got[tag:tag+1]), 0, tag)),
				c.Start(doomed, comm.Recv(cell.Slice(tag, tag+1), 0, tag+1)))
		}
		until := func(done func() bool) {
			for !done() && ctx.Err() == nil {
				time.Sleep(time.Millisecond)
			}
		}
		until(sent.Load)
		held := heap.InUse()
		err = cell.Free()
		cancel()
		until(func() bool { return heap.InUse() < held }) // when the last cancelled receive lets go
		for tag, r := range requests {
			if tag%2 == 1 {
				assert.ErrorIs(t, r.Wait(), context.Canceled)
			} else if assert.NoError(t, r.Wait()) {
				assert.EqualValues(t, tag, got[tag])
			}
		}
		return errors.Join(err, c.Do(ctx, comm.Barrier()))
	})
}

func TestBuildingAnOpAllocatesNothing(t *testing.T) {
	values := make([]int, 2)
	views := []buffer.Buffer[int]{buffer.Of(values[:1])}
	var ops [3]comm.Op
	require.Zero(t, testing.AllocsPerRun(10, func() {
		ops[0] = comm.AllReduce(buffer.Of(values), buffer.Of(values), reduceops.Sum)
		ops[1] = comm.GatherV(views, buffer.Of(values[1:]), 0)
		ops[2] = comm.Send(buffer.Of(values), 0, 0)
	}))
}
