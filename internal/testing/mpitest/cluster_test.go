package mpitest

import (
	"context"
	"fmt"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestRanksLandWhereTheyArePlaced(t *testing.T) {
	Each(t, func(t *testing.T, m MPI) {
		t.Parallel()
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
		defer cancel()
		c := NewCluster(t, 3)
		placement := []int{1, 0, 1, 2, 1, 0}
		cmd := c.Command(ctx, m, placement, "sh", "-c", `echo "$OMPI_COMM_WORLD_RANK$PMI_RANK@$(hostname)"`)
		cmd.Stderr = t.Output()
		output, err := cmd.Output()
		require.NoError(t, err)
		var want []string
		for rank, node := range placement {
			want = append(want, fmt.Sprintf("%d@%s", rank, c.Host(node)))
		}
		require.ElementsMatch(t, want, strings.Fields(string(output)))
	})
}

func TestCutStopsTrafficAndCleanupEndsStragglers(t *testing.T) {
	var straggler *exec.Cmd
	t.Run("cluster", func(t *testing.T) {
		c := NewCluster(t, 2)
		// Ten datagrams of 1,000 bytes, to a port on which nobody listens.
		send := func() int64 {
			before, _ := c.Traffic(1)
			c.shell(c.nodes[0], `for i in $(seq 10); do bash -c 'printf %1000s >/dev/udp/`+nodeAddress(1)+`/9'; done`)
			after, _ := c.Traffic(1)
			return after - before
		}
		require.GreaterOrEqual(t, send(), int64(9_000))
		c.Cut(1)
		require.Less(t, send(), int64(1_000), "only the chatter of the bridge port itself")

		argv := append(enter(c.nodes[1]), "sh", "-c", "echo; exec sleep 60")
		straggler = exec.Command(argv[0], argv[1:]...)
		ready, err := straggler.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, straggler.Start())
		_, err = ready.Read(make([]byte, 1))
		require.NoError(t, err)
	})
	if straggler != nil {
		require.ErrorContains(t, straggler.Wait(), "killed")
	}
}
