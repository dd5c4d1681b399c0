package shm

import (
	"context"
	"math"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/internal/testing/transporttest"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// countEpochs runs k on every team, checks the result and returns how many epochs it took.
func countEpochs(t *testing.T, teams []*Team, k transporttest.Collective) int {
	k.Element = transporttest.Affine
	calls, verify := k.Calls(len(teams))
	before := teams[0].epoch
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var ranks sync.WaitGroup
	for rank, b := range teams {
		ranks.Go(func() {
			w := transport.Waiter{Policy: &b.segment.node.Policy, AbortChecker: checkerFunc(ctx.Err)}
			assert.NoError(t, transport.Do(b, &w, &calls[rank]))
		})
	}
	ranks.Wait()
	require.NoError(t, verify(), "%+v", k)
	return int(teams[0].epoch - before)
}

func makeCMATeams(t *testing.T) (teams []*Team) {
	own := getOwnEndpoint()
	if !own.read(make([]byte, 1), own.cookieAddress) {
		t.Skip("this kernel reads no process's memory")
	}
	_, segments := openSegments(t, transport.CMAMinRanks)
	for _, segment := range segments {
		teams = append(teams, segment.NewTeam(0, nil))
	}
	return teams
}

func TestCMAReadsLongBlocksInOneEpoch(t *testing.T) {
	teams := makeCMATeams(t)
	const cmaEpochs = 2 // the headers, and the verdicts
	require.Equal(t, cmaEpochs, countEpochs(t, teams, transporttest.Collective{Kind: transport.Scatter, Count: 5001, Root: 4}))
	require.Equal(t, cmaEpochs, countEpochs(t, teams, transporttest.Collective{Kind: transport.ScatterV, Count: 20_000, Root: 1}))
	require.Equal(t, cmaEpochs, countEpochs(t, teams, transporttest.Collective{Kind: transport.AllToAll, Count: 60_001}))
	require.Greater(t, countEpochs(t, teams, transporttest.Collective{Kind: transport.AllToAll, Count: 5001}), cmaEpochs)
	require.Greater(t, countEpochs(t, teams, transporttest.Collective{Kind: transport.Scatter, Count: 5001, Strided: true}), cmaEpochs)
}

func TestFailedCMAFallsBackToSlotsPermanently(t *testing.T) {
	for name, corrupt := range map[string]func(*cmaEndpoint){
		"no such process": func(c *cmaEndpoint) { c.pid = math.MaxInt32 },
		"another process": func(c *cmaEndpoint) { c.cookie++ },
		"no such address": func(c *cmaEndpoint) { c.cookieAddress = 8 },
	} {
		t.Run(name, func(t *testing.T) {
			teams, k := makeCMATeams(t), transporttest.Collective{Kind: transport.Scatter, Count: 5001, Root: 2}
			corrupt(&teams[0].segment.node.segment.getRecord(k.Root).endpoint)
			first := countEpochs(t, teams, k)
			require.Equal(t, first-1, countEpochs(t, teams, k), "the second call wastes no epoch on trying")
			require.Greater(t, first, 3)
		})
	}
}
