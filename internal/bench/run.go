package bench

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/reduceops"
)

// Side is the name of this library in results.
const Side = "gpucomm"

// Runner times cells. All ranks need the same, apart from Starting and Report.
type Runner struct {
	// Time is about how long a cell is timed. A cell makes at least five calls, however long they take.
	Time time.Duration
	// Floors has each cell's floor timed too.
	Floors bool
	// Starting, unless nil, is called before a cell.
	Starting func(Cell)
	// Report, unless nil, gets each result once all ranks have checked it.
	Report func(Result) error
}

// Run times the cells on this rank. Neighbours that differ only in their mode share their buffers.
func (r Runner) Run(ctx context.Context, c *comm.Comm, cells []Cell) error {
	for _, k := range cells {
		if err := k.Check(); err != nil {
			return err
		}
	}
	if err := warmUp(ctx, c); err != nil {
		return err
	}
	floors := map[Cell]float64{}
	for len(cells) > 0 {
		n := 1
		for n < len(cells) && shareBuffers(cells[0], cells[n]) {
			n++
		}
		if r.Starting != nil {
			r.Starting(cells[0])
		}
		results, err := r.measure(ctx, c, cells[:n])
		if err == nil && r.Floors && cells[0].Bytes > 0 && !cells[0].IsFloor() {
			err = r.addFloors(ctx, c, results, floors)
		}
		if err != nil {
			return fmt.Errorf("%v: %w", cells[0], err)
		}
		for i := 0; i < n && r.Report != nil; i++ {
			if err := r.Report(results[i]); err != nil {
				return err
			}
		}
		cells = cells[n:]
	}
	return nil
}

// warmUp keeps the ranks busy until their processes have settled, which would slow the first cell by half.
func warmUp(ctx context.Context, c *comm.Comm) (err error) {
	for began, spent := time.Now(), time.Duration(0); err == nil && spent < 40*time.Millisecond; {
		spent, err = comm.Combine(ctx, c, time.Since(began), reduceops.Max)
	}
	return err
}

func shareBuffers(a, b Cell) bool {
	a.Mode = b.Mode
	return a == b
}

// fits refuses buffers for which the machine has no memory, as making a slice of them would be fatal.
func fits(c *comm.Comm, k Cell) error {
	var machine unix.Sysinfo_t
	if err := unix.Sysinfo(&machine); err != nil {
		return err
	}
	// There are two buffers and the image that checks one, and at least the local ranks up to this one.
	bytes, _ := k.busBytes(c.Size())
	need, have := 3*bytes*float64(c.LocalRank()+1), float64(machine.Totalram)*float64(machine.Unit)
	if need > have {
		return fmt.Errorf("the buffers and their check need %s GiB of host memory, and the machine has %s", Figure(need/(1<<30)), Figure(have/(1<<30)))
	}
	return nil
}

func (r Runner) measure(ctx context.Context, c *comm.Comm, cells []Cell) (results []Result, err error) {
	if err := fits(c, cells[0]); err != nil {
		return nil, err
	}
	c = c.Lane(cells[0].Lane)
	trial, err := cells[0].trial(c.Size()).Prepare(ctx, c)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			c.Abort(err) // so that no peer waits, and nothing is left on the stream
		}
		err = errors.Join(err, trial.Free())
	}()
	l := newLoop(c, cells[0], trial)
	if input := region(trial.Input()); cells[0].Operation == Download && input.Bytes > 0 {
		pinned, unpin, pinErr := pin(&input)
		if pinErr != nil {
			return nil, pinErr
		}
		defer func() { err = errors.Join(err, unpin()) }()
		l.call = func(context.Context, int) error { return move(&pinned, &input) }
	}
	for _, k := range cells {
		result := Result{Side: Side, Ranks: c.Size(), Cell: k}
		if result.Microseconds, err = l.time(ctx, k.Mode, r.Time); err != nil {
			return nil, err
		}
		if s := trial.Input().Stream(); s != nil {
			info := s.Device().Info()
			result.Device, result.Simulated = info.Name, info.Backend == comm.BackendSim
		}
		results = append(results, result)
	}
	if cells[0].IsFloor() {
		return results, nil
	}
	route, err := l.check(ctx)
	if err != nil {
		return nil, err
	}
	for i := range results {
		results[i].Route = route
	}
	return results, c.Do(ctx, comm.Barrier())
}

// pin returns as much pinned memory as a region of a device has, and the function that frees it.
func pin(like *memory.Region) (pinned memory.Region, free func() error, err error) {
	if pinned, err = memory.AllocHost(like.Bytes); err != nil {
		return pinned, nil, err
	}
	gpu := like.Stream.Device().Driver()
	if _, err := gpu.Register(pinned.Ptr, pinned.Mem.Block.Bytes()); err != nil {
		return pinned, nil, errors.Join(err, pinned.Mem.Free())
	}
	return pinned, func() error { return errors.Join(like.Stream.Sync(), gpu.Unregister(pinned.Ptr), pinned.Mem.Free()) }, nil
}

func (r Runner) addFloors(ctx context.Context, c *comm.Comm, results []Result, known map[Cell]float64) error {
	var unknown []Cell
	for _, result := range results {
		if f := result.floor(); known[f] == 0 {
			unknown = append(unknown, f)
		}
	}
	if unknown != nil {
		floors, err := r.measure(ctx, c, unknown)
		if err != nil {
			return err
		}
		for _, f := range floors {
			known[f.Cell] = f.Microseconds
		}
	}
	for i := range results {
		results[i].Floor = known[results[i].floor()]
	}
	return nil
}
