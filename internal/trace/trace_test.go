package trace

import (
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/gpucomm/gpucomm/internal/testing/tracetest"
)

func newTrace(t testing.TB, ranks int) (path string, recorders []*Recorder) {
	path = filepath.Join(t.TempDir(), "a trace.json")
	require.NoError(t, os.WriteFile(path, []byte(strings.Repeat("an earlier trace\n", 100)), 0o600))
	for range ranks {
		require.NoError(t, Create(path))
	}
	for rank := range ranks {
		r, err := Open(path, rank)
		require.NoError(t, err)
		t.Cleanup(func() { r.Close() })
		recorders = append(recorders, r)
	}
	return path, recorders
}

func closeAndRead(t require.TestingT, path string, recorders ...*Recorder) []tracetest.Span {
	for _, r := range recorders {
		require.NoError(t, r.Close())
	}
	spans, err := tracetest.Read(path)
	require.NoError(t, err)
	return spans
}

func TestRanksAndGoroutinesShareOneFile(t *testing.T) {
	const goroutines, operations = 3, 700
	path, recorders := newTrace(t, 4)
	var all sync.WaitGroup
	for _, r := range recorders {
		for range goroutines {
			all.Go(func() {
				for range operations {
					track := r.Begin("op")
					track.Record(Upload, "part", track.Now(), nil)
					track.End(nil)
				}
			})
		}
	}
	all.Wait()
	counts := map[[2]any]int{}
	for _, span := range closeAndRead(t, path, recorders...) {
		counts[[2]any{span.Rank, span.Row}]++
		require.Empty(t, span.Parent)
	}
	for rank, r := range recorders {
		require.Equal(t, goroutines*operations, counts[[2]any{rank, "operations"}])
		require.Equal(t, goroutines*operations, counts[[2]any{rank, "upload"}])
		require.LessOrEqual(t, len(r.tracks), goroutines)
	}
}

func TestTextStaysText(t *testing.T) {
	path, _ := newTrace(t, 0)
	rapid.Check(t, func(t *rapid.T) {
		text := rapid.StringOf(rapid.OneOf(rapid.Rune(), rapid.RuneFrom([]rune("\"\\\n]},{%\x00\u2028")))).Draw(t, "text")
		require.NoError(t, Create(path))
		r, err := Open(path, 0)
		require.NoError(t, err)
		r.Begin(text).End(map[string]any{"error": text, "bad": "\xff", "long": strings.Repeat("\x00é", maxLine), "other": true})
		span := closeAndRead(t, path, r)[0]
		require.Equal(t, []any{text, text, "\ufffd", true}, []any{span.Name, span.Details["error"], span.Details["bad"], span.Details["other"]})
		require.Less(t, len(span.Details["long"].(string)), maxText+10)
	})
}

func TestAnOperationShowsBeforeItEnds(t *testing.T) {
	path, recorders := newTrace(t, 1)
	recorders[0].Begin("quick").End(nil)
	track := recorders[0].Begin("slow")
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		spans := closeAndRead(t, path)
		require.Len(t, spans, 2)
		require.Equal(t, tracetest.Never, spans[1].End)
	}, 30*time.Second, tick/4)
	track.End(map[string]any{"route": "host"})
	spans := closeAndRead(t, path, recorders...)
	require.Len(t, spans, 2)
	require.Less(t, spans[1].End, tracetest.Never)
	require.Equal(t, "host", spans[1].Details["route"])
}

func TestAKilledWritersHalfLineIsDropped(t *testing.T) {
	for cut := int64(1); cut < 60; cut++ {
		path, recorders := newTrace(t, 2)
		recorders[0].Begin("kept").End(nil)
		recorders[0].Begin("last").End(nil)
		require.NoError(t, recorders[0].Close())
		info, err := os.Stat(path)
		require.NoError(t, err)
		require.NoError(t, os.Truncate(path, info.Size()-cut))
		recorders[1].Begin("later").End(nil)
		spans := closeAndRead(t, path, recorders...)
		require.Equal(t, []string{"kept", "later"}, []string{spans[0].Name, spans[len(spans)-1].Name})
	}
}

func TestAStoppedWriterHoldsUpNobodyAndLosesNothing(t *testing.T) {
	const operations = 3000 // which is several times flushBytes
	path, recorders := newTrace(t, 2)
	stopped, r := recorders[0].file, recorders[1]
	recorders[0].timer.Stop()
	require.NoError(t, stopped.runLocked(lockTimeout, func() error {
		for range operations {
			r.Begin("op").End(nil)
		}
		r.Flush()
		return nil
	}))
	require.Len(t, closeAndRead(t, path, recorders...), operations)
}

func TestMemoryIsBounded(t *testing.T) {
	_, recorders := newTrace(t, 1)
	r := recorders[0]
	for range 5000 {
		r.Begin("op").End(nil)
	}
	require.Zero(t, testing.AllocsPerRun(1000, func() { r.Begin("op").End(nil) }))
	require.NoError(t, r.Close())
	require.Less(t, cap(r.pending), 2*flushBytes)
}

func TestFailuresAreNamed(t *testing.T) {
	dir := t.TempDir()
	require.ErrorIs(t, Create(filepath.Join(dir, "no", "trace.json")), os.ErrNotExist)
	require.ErrorIs(t, Create(dir), unix.EISDIR)
	require.NoError(t, unix.Mkfifo(filepath.Join(dir, "pipe"), 0o600))
	require.ErrorContains(t, Create(filepath.Join(dir, "pipe")), "regular file")

	path, recorders := newTrace(t, 1)
	require.NoError(t, os.Truncate(path, 0))
	recorders[0].Begin("op").End(nil)
	require.ErrorContains(t, recorders[0].Close(), "the trace is incomplete: something else has overwritten")
	_, err := Open(path, 0)
	require.ErrorContains(t, err, "is not this job's trace")
}

func TestNilRecordsNothing(t *testing.T) {
	var r *Recorder
	var track *Track
	r.Flush()
	require.NoError(t, r.Close())
	require.Zero(t, testing.AllocsPerRun(10, func() { track.Span("part", track.Now()) }))
}

func BenchmarkOperation(b *testing.B) {
	_, recorders := newTrace(b, 1)
	for b.Loop() {
		recorders[0].Begin("AllReduce").End(map[string]any{"bytes": 8, "route": "host"})
	}
}
