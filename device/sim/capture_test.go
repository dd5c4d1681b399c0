package sim_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/device/sim"
)

func TestCapturedWorkDoesNotRun(t *testing.T) {
	r := newRig(t, sim.Config{})
	dst, src, event := r.holding(all(1, 8)), r.holding(all(2, 8)), r.newEvent()
	r.must(r.s.Record(event))
	end := r.BeginCapture(r.stream)
	r.must(r.s.Copy(dst, src, driver.Bytes(8)), errorOf(event.Done()), r.newStream().Sync(), r.d.Free(r.alloc(8)))
	nodeCount, err := end()
	r.must(err)
	assert.Equal(t, 1, nodeCount)
	assert.Equal(t, all(1, 8), r.read(dst, 8))
}

func TestProhibitedCallsInvalidateACapture(t *testing.T) {
	r := newRig(t, sim.Config{})
	ptr, event := r.alloc(8), r.newEvent()
	for name, call := range map[string]func() error{
		"Sync":     r.s.Sync,
		"Download": func() error { return r.s.Download(pointer(all(0, 8)), ptr, driver.Bytes(8)) },
		"Done":     func() error { r.must(r.s.Record(event)); return errorOf(event.Done()) },
	} {
		end := r.BeginCapture(r.stream)
		assert.Error(t, call(), name)
		assert.ErrorContains(t, errorOf(end()), name+" is not permitted during a graph capture")
	}
}

func TestMissingStreamMemOps(t *testing.T) {
	r := newRig(t, sim.Config{NoStreamMemOps: true})
	_, word := r.word()
	assert.True(t, r.d.Info().NoStreamMemOps)
	assert.ErrorContains(t, r.s.WriteWord(word, 1), "does not support")
	assert.ErrorContains(t, r.s.WaitWord(word, 0), "does not support")
}
