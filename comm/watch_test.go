package comm_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/heap"
	"github.com/gpucomm/gpucomm/reduceops"
)

// getWaitCases lists ways for a rank to wait for a peer that does nothing.
func getWaitCases(t testing.TB, peer int) map[string]func(context.Context, *comm.Comm) error {
	do := func(lane int, op func() comm.Op) func(context.Context, *comm.Comm) error {
		return func(ctx context.Context, c *comm.Comm) error { return c.Lane(lane).Do(ctx, op()) }
	}
	sum := func() comm.Op { b := mappable[int](t, 1<<14); return comm.AllReduce(b, b, reduceops.Sum) }
	return map[string]func(context.Context, *comm.Comm) error{
		"Barrier":   do(0, comm.Barrier),
		"AllReduce": do(0, sum),
		"lane":      do(3, sum),
		"Recv":      do(0, func() comm.Op { return comm.Recv(zeroed[int](1), peer, 0) }),
		"Send":      do(0, func() comm.Op { return comm.Send(zeroed[int](1<<14), peer, 0) }),
		"Start": func(ctx context.Context, c *comm.Comm) error {
			first, second := c.Start(ctx, comm.Barrier()), c.Start(ctx, comm.Barrier())
			<-second.Done()
			return errors.Join(first.Wait(), second.Wait())
		},
		"Split": func(ctx context.Context, c *comm.Comm) error { _, err := c.Split(ctx, 0, 0); return err },
	}
}

func TestADeadlineEndsAnyWaitAndNamesTheAwaitedRank(t *testing.T) {
	for name, wait := range getWaitCases(t, 1) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			err := outcomes(t, 2, func(ctx context.Context, c *comm.Comm) error {
				if c.Rank() == 1 {
					return nil
				}
				ctx, cancel := context.WithTimeout(ctx, 200*time.Millisecond)
				defer cancel()
				return wait(ctx, c)
			})[0]
			require.ErrorIs(t, err, context.DeadlineExceeded)
			require.ErrorContains(t, err, "while waiting for rank 1")
		})
	}
}

// stallLog collects what is logged until the test ends.
type stallLog struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func captureStalls(t *testing.T) *stallLog {
	log, before := new(stallLog), slog.Default()
	slog.SetDefault(slog.New(slog.NewTextHandler(log, nil)))
	t.Cleanup(func() { slog.SetDefault(before) })
	return log
}

func (l *stallLog) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(line)
}

func (l *stallLog) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func (l *stallLog) await(ctx context.Context, lines int) {
	for strings.Count(l.String(), "\n") < lines && ctx.Err() == nil {
		time.Sleep(time.Millisecond)
	}
}

func TestACancelledCollectiveNamesAllAwaitedRanksAndBreaksTheRest(t *testing.T) {
	// On a lane rank 0 hears of rank 3 only through rank 2.
	for lane, row := range []struct {
		present  []bool
		expected string
	}{
		{[]bool{true, false, true, false}, "while waiting for ranks 1, 3"},
		{[]bool{true, true, true, false}, "rank 3"},
	} {
		log, waiting := captureStalls(t), 2+lane
		cancelableCtx, cancel := context.WithCancelCause(context.Background())
		defer cancel(nil)
		errs := outcomes(t, 4, func(ctx context.Context, c *comm.Comm) error {
			if !row.present[c.Rank()] {
				log.await(ctx, waiting)
				cancel(errors.New("the user pressed stop"))
				return nil
			}
			if c.Rank() == 0 {
				ctx = cancelableCtx
			}
			return c.Lane(lane).Do(ctx, comm.Barrier())
		}, comm.WithStallWarning(30*time.Millisecond))
		require.ErrorIs(t, errs[2], comm.ErrBroken)
		for _, err := range []error{errs[0], errs[2]} {
			require.ErrorIs(t, err, context.Canceled)
			require.ErrorContains(t, err, "the user pressed stop")
			require.ErrorContains(t, err, row.expected)
		}
	}
}

func TestCancellingAnUnmatchedRecvBreaksAndKeepsNothing(t *testing.T) {
	require.NoError(t, errors.Join(outcomes(t, 2, func(ctx context.Context, c *comm.Comm) error {
		if c.Rank() == 1 {
			return errors.Join(c.Do(ctx, comm.Barrier()), c.Do(ctx, comm.Send(buffer.Of([]int{7}), 0, 0)))
		}
		const big = 64 << 20 // far more than any other test leaves for later
		before := heap.InUse()
		dst, err := buffer.AllocHost[byte](big)
		require.NoError(t, err)
		brief, cancel := context.WithTimeout(ctx, 10*time.Millisecond)
		defer cancel()
		for range 2 { // while it waits, and before it starts
			assert.ErrorIs(t, c.Do(brief, comm.Recv(dst, 1, 0)), context.DeadlineExceeded)
		}
		assert.NoError(t, dst.Free())
		assert.Less(t, heap.InUse()-before, big/2)
		got := zeroed[int](1)
		err = errors.Join(c.Do(ctx, comm.Barrier()), c.Do(ctx, comm.Recv(got, 1, 0)))
		assert.Equal(t, []int{7}, got.Host())
		return err
	})...))
}

func TestAStallIsLoggedOnceAndIsNoFailure(t *testing.T) {
	for name, ops := range map[string][2]comm.Op{
		"Barrier":                             {comm.Barrier(), comm.Barrier()},
		`"Recv of 2 int8 from rank 1, tag 4"`: {comm.Recv(zeroed[int8](2), 1, 4), comm.Send(zeroed[int8](2), 0, 4)},
	} {
		log := captureStalls(t)
		require.NoError(t, errors.Join(outcomes(t, 2, func(ctx context.Context, c *comm.Comm) error {
			if c.Rank() == 1 {
				assert.NoError(t, c.Do(ctx, comm.Send(zeroed[int8](3), 0, 9)))
				for !strings.Contains(log.String(), name) && ctx.Err() == nil {
					time.Sleep(time.Millisecond)
				}
				time.Sleep(50 * time.Millisecond)
			} else {
				assert.NoError(t, c.Do(ctx, comm.Recv(zeroed[int8](3), 1, 9)))
			}
			return c.Do(ctx, ops[c.Rank()])
		}, comm.WithStallWarning(20*time.Millisecond))...))
		require.Equal(t, 1, strings.Count(log.String(), "rank=0 operation="+name), log)
		require.Regexp(t, fmt.Sprintf(`level=WARN .* rank=0 operation=%s waited=\S+s for="rank 1" `+
			`last_called="rank 1: Send of 3 int8 to rank 0, tag 9" called_at=\S+/watch_test.go:\d+\n`, name), log)
	}
}

func TestAShortWaitLogsNothing(t *testing.T) {
	log := captureStalls(t)
	for _, opt := range []comm.Option{nil, comm.WithStallWarning(0)} {
		require.NoError(t, errors.Join(outcomes(t, 2, func(ctx context.Context, c *comm.Comm) error {
			time.Sleep(time.Duration(c.Rank()) * 40 * time.Millisecond)
			return c.Do(ctx, comm.Barrier())
		}, opt)...))
	}
	require.Empty(t, log.String())
}

func TestShortSendsAheadOfACollectiveDoNotDeadlock(t *testing.T) {
	const messages = 3000 // more than a ring holds
	require.NoError(t, errors.Join(outcomes(t, 2, func(ctx context.Context, c *comm.Comm) (err error) {
		cell := zeroed[int](1)
		for i := 0; i < messages && err == nil && c.Rank() == 0; i++ {
			cell.Host()[0] = i
			err = c.Do(ctx, comm.Send(cell, 1, 0))
		}
		err = errors.Join(err, c.Do(ctx, comm.Barrier()))
		for i := 0; i < messages && err == nil && c.Rank() == 1; i++ {
			if err = c.Do(ctx, comm.Recv(cell, 0, 0)); cell.Host()[0] != i {
				return fmt.Errorf("message %d came in place of %d", cell.Host()[0], i)
			}
		}
		return err
	})...))
}
