package core

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/gpucomm/gpucomm/internal/bootstrap"
	"github.com/gpucomm/gpucomm/internal/config"
)

// Run is comm.Run.
func Run(ctx context.Context, rankCount int, f func(context.Context, *Comm) error, options config.Options) error {
	s, err := config.Resolve(options)
	var members []bootstrap.Membership
	if err == nil {
		members, err = bootstrap.JoinGoroutines(&s, rankCount)
	}
	if err != nil {
		return fmt.Errorf("gpucomm: Run: %w", err)
	}
	var ranks sync.WaitGroup
	var mu sync.Mutex
	var failures []error
	report := func(err error) {
		mu.Lock()
		defer mu.Unlock()
		failures = append(failures, err)
	}
	for _, member := range members {
		j := &job{Membership: member, settings: s}
		j.settings.List = slices.Clone(s.List)
		ranks.Go(func() { j.run(ctx, f, report) })
	}
	ranks.Wait()
	if i := slices.IndexFunc(failures, func(err error) bool { return !errors.Is(err, ErrBroken) }); i > 0 {
		return failures[i]
	} else if len(failures) > 0 {
		return failures[0]
	}
	return nil
}

func (j *job) run(ctx context.Context, f func(context.Context, *Comm) error, report func(error)) {
	defer j.reapers.Wait()
	c, err := j.start(ctx)
	if err != nil {
		report(fmt.Errorf("gpucomm: Run: %w", err))
		return
	}
	err = fmt.Errorf("rank %d ended its goroutine", j.Rank) // unless f returns or panics
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("rank %d: %w", j.Rank, newPanicError(value))
		}
		if err != nil {
			report(err)
			if c.enter() == nil {
				c.abort(fmt.Errorf("%w: rank %d failed: %w", ErrPeerLost, j.Rank, err))
				c.exit()
			}
		}
		if err := c.Close(); err != nil {
			report(err)
		}
	}()
	err = f(ctx, c)
}
