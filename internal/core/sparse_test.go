package core

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/config"
	"github.com/gpucomm/gpucomm/internal/transport"
)

func TestPullSendsOneMessageToEachNeighbor(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	require.NoError(t, Run(ctx, 16, func(ctx context.Context, c *Comm) error {
		var wanted []Remote
		for i := range 12_000 { // too many for an eager message
			wanted = append(wanted, Remote{Rank: (c.Rank() + c.Size() + i%3 - 1) % c.Size(), Index: i * 7 % 100})
		}
		plan, err := c.Plan(ctx, 100, wanted)
		pull := newSliceOp(transport.Pull, 0, make([]int, len(wanted)), make([]int, 100))
		pull.SetPlan(plan)
		err = errors.Join(err, c.Do(ctx, pull))
		messageCount := 0
		for _, idle := range append(c.idleTasks.Drain(), c.idleTask.Load()) {
			messageCount = max(messageCount, len(idle.spare))
		}
		assert.Equal(t, 4, messageCount, "two sends, two receives, and nothing for its own elements")
		return err
	}, config.Options{}))
}
