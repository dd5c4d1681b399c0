package stresstest

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/testing/testenv"
	"github.com/gpucomm/gpucomm/internal/wait"
	"github.com/gpucomm/gpucomm/reduceops"
)

var (
	seedFlag  = flag.Uint64("seed", 1, "the first seed of a trial")
	shareFlag = flag.Float64("share", 1, "the fraction of a whole trial to run")
)

// extent returns how much of a trial to run.
func extent(short, whole int) int {
	if testenv.IsLong() {
		return max(int(float64(whole)**shareFlag), 1)
	}
	return short
}

// orders passes a seed and an extent to the ranks, which get them from ordered.
func orders(seed uint64, extent int) []string {
	return []string{fmt.Sprint("TRIAL_SEED=", seed), fmt.Sprint("TRIAL_EXTENT=", extent), "GPUCOMM_DEVICE=sim", "GPUCOMM_STALL_WARNING=2m"}
}

func ordered() (seed uint64, extent int) {
	seed, _ = strconv.ParseUint(os.Getenv("TRIAL_SEED"), 10, 64)
	extent, _ = strconv.Atoi(os.Getenv("TRIAL_EXTENT"))
	return seed, extent
}

func join(ctx context.Context, t *testing.T) *comm.Comm {
	c, err := comm.Join(ctx)
	require.NoError(t, err)
	return c
}

// program is one rank's part in an endless legal program, all of whose results are checked.
type program struct {
	world, part *comm.Comm
	// All ranks draw the same from shared, so they agree on what comes next.
	shared, own *rand.Rand
	// operations counts this rank's, a Send and its Recv as one, and inBursts a part of them.
	operations, inBursts int
}

func newProgram(c *comm.Comm, seed uint64) *program {
	return &program{world: c, part: c, shared: rand.New(rand.NewPCG(seed, 0)), own: rand.New(rand.NewPCG(seed, uint64(c.Rank()+1)))}
}

// draw returns a case for c, with a verb that this rank may choose alone. Most are small.
func (p *program) draw(c *comm.Comm) conformance.Case {
	maxBytes := 4 << 10
	if p.shared.IntN(16) == 0 {
		maxBytes = 512 << 10
	}
	k := conformance.Draw(rand.New(rand.NewPCG(p.shared.Uint64(), 0)), c.Size(), maxBytes)
	if k.Rounding = true; p.shared.IntN(4) == 0 {
		k.Verb = conformance.Verb(p.own.IntN(3))
	}
	return k
}

func (p *program) lane() int {
	return []int{0, 0, 0, 0, 1, 2, comm.MaxLane}[p.shared.IntN(7)]
}

func (p *program) step(ctx context.Context) error {
	c := []*comm.Comm{p.world, p.part}[p.shared.IntN(2)]
	if p.own.IntN(32) == 0 { // at times long enough for the others to fall asleep
		wait.Sleep(time.Microsecond << p.own.IntN(13))
	}
	switch choice := p.shared.IntN(20); {
	case choice == 0:
		return p.split(ctx)
	case choice == 1:
		return p.burst(ctx, c.Lane(p.shared.IntN(8)/7))
	case choice < 5:
		return p.startSeveral(ctx, c)
	case choice < 7:
		return p.runSideBySide(ctx, c)
	}
	return p.repeat(ctx, c.Lane(p.lane()), p.draw(c))
}

func (p *program) split(ctx context.Context) (err error) {
	if p.part != p.world {
		err = p.part.Close()
	}
	p.operations++
	part, splitErr := p.world.Split(ctx, p.own.IntN(1+p.shared.IntN(3)), p.own.IntN(4))
	p.part = part
	return errors.Join(err, splitErr)
}

// burst runs short operations back to back, so that ranks run ahead of each other as far as they can.
func (p *program) burst(ctx context.Context, c *comm.Comm) error {
	size, rank := c.Size(), c.Rank()
	in, out := make([]int, size), make([]int, size)
	src, dst := buffer.Of(in), buffer.Of(out)
	ring := []comm.Op{comm.Send(src, (rank+1)%size, 1), comm.Recv(dst, (rank+size-1)%size, 1)}
	sum, swap := comm.AllReduce(dst, src, reduceops.Sum), comm.AllToAll(dst, src)
	for range p.shared.IntN(3000) {
		p.operations++
		p.inBursts++
		base := p.shared.IntN(1 << 40)
		for i := range in {
			in[i] = base + rank*size + i
		}
		ops, want := ring, func(i int) int { return base + (rank+size-1)%size*size + i }
		switch base % 3 {
		case 1:
			ops, want = []comm.Op{sum}, func(i int) int { return (base+i)*size + size*size*(size-1)/2 }
		case 2:
			ops, want = []comm.Op{swap}, func(i int) int { return base + i*size + rank }
		}
		if err := conformance.Verb(p.own.IntN(8)/7).Run(ctx, c, ops...); err != nil {
			return err
		}
		for i, got := range out {
			if got != want(i) {
				return fmt.Errorf("%w: in a burst, element %d is %d, not %d", errWrong, i, got, want(i))
			}
		}
	}
	return nil
}

// repeat runs one case several times on the same buffers.
func (p *program) repeat(ctx context.Context, c *comm.Comm, k conformance.Case) error {
	trial, err := k.Prepare(ctx, c)
	if err != nil {
		return err
	}
	for n := 1 + p.shared.IntN(8); n > 0 && err == nil; n-- {
		p.operations++
		if err = trial.Run(ctx); err == nil {
			err = mustBeRight(trial)
		}
		if err == nil && n > 1 {
			err = trial.Reset()
		}
	}
	return errors.Join(err, trial.Free())
}

// errWrong marks a wrong result that was reported as a success.
var errWrong = errors.New("a wrong result passed for a success")

func mustBeRight(trial *conformance.Trial) error {
	if err := trial.Verify(); err != nil {
		return fmt.Errorf("%w: %v: %w", errWrong, trial.Case, err)
	}
	return nil
}

// startSeveral has requests pending on the same and on different lanes, and waits in any order.
func (p *program) startSeveral(ctx context.Context, c *comm.Comm) (err error) {
	var trials []*conformance.Trial
	var lanes []*comm.Comm
	for range 2 + p.shared.IntN(4) {
		lane := c.Lane(p.lane())
		trial, prepareErr := p.draw(c).Prepare(ctx, lane)
		if prepareErr != nil {
			return prepareErr
		}
		defer func() { err = errors.Join(err, trial.Free()) }()
		trials, lanes = append(trials, trial), append(lanes, lane)
	}
	var requests []*comm.Request
	for i, trial := range trials {
		requests = append(requests, lanes[i].Start(ctx, trial.Ops(trial.Root)...))
	}
	for _, i := range p.own.Perm(len(trials)) {
		p.operations++
		failure := requests[i].Wait()
		if failure == nil {
			failure = mustBeRight(trials[i])
		}
		err = errors.Join(err, failure)
	}
	return err
}

// runSideBySide gives each of three lanes a goroutine. Those have no common order, so none enqueues.
func (p *program) runSideBySide(ctx context.Context, c *comm.Comm) error {
	var lanes sync.WaitGroup
	errs := make([]error, 3)
	for lane := range errs {
		k := p.draw(c)
		k.Verb = min(k.Verb, conformance.Start)
		p.operations++
		lanes.Go(func() {
			trial, err := k.Prepare(ctx, c.Lane(lane))
			if err == nil {
				if err = trial.Run(ctx); err == nil {
					err = mustBeRight(trial)
				}
				err = errors.Join(err, trial.Free())
			}
			errs[lane] = err
		})
	}
	lanes.Wait()
	return errors.Join(errs...)
}
