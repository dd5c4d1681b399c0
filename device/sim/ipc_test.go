package sim_test

import (
	"bufio"
	"context"
	"encoding/hex"
	"fmt"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/device/sim"
)

func TestAnotherContextsMemoryNeedsAnImport(t *testing.T) {
	m := sim.New(sim.Config{})
	owner, peer := openRig(t, m, 0), openRig(t, m, 0)
	theirs, mine := owner.holding(all(1, 64)), peer.alloc(64)
	assert.Error(t, errorOf(peer.d.Lookup(theirs)))
	assert.Error(t, errorOf(peer.d.Export(theirs)))
	assert.Error(t, peer.d.Free(theirs))
	assert.ErrorContains(t, peer.s.Copy(mine, theirs, driver.Bytes(64)), "not memory that this context has")
	assert.ErrorContains(t, peer.s.Wait(owner.newEvent()), "not of this context")

	mapped := peer.mapped(owner.export(theirs))
	assert.NotEqual(t, theirs, mapped)
	assert.Equal(t, all(1, 64), peer.read(mapped, 64))
	assert.Error(t, errorOf(peer.d.Export(mapped)))
	assert.Error(t, errorOf(owner.d.Export(theirs+8)))
}

func TestFreeBeforeUnimportBreaksTheContext(t *testing.T) {
	m := sim.New(sim.Config{})
	owner, peer := openRig(t, m, 0), openRig(t, m, 1)
	first, second := owner.alloc(64), owner.alloc(64)
	handle := owner.export(first)
	assert.Equal(t, handle, owner.export(first))
	owner.must(peer.d.Unimport(peer.mapped(handle)), owner.d.Free(first))
	assert.ErrorContains(t, errorOf(peer.d.Import(handle)), "freed")

	peer.mapped(owner.export(second))
	assert.ErrorContains(t, owner.d.Free(second), "freed with 1 open imports")
	assert.ErrorContains(t, owner.s.Sync(), "the context is broken")
}

func TestCloseBeforeUnimportFails(t *testing.T) {
	m := sim.New(sim.Config{})
	owner, peer := openRig(t, m, 0), openRig(t, m, 1)
	peer.mapped(owner.export(owner.alloc(64)))
	assert.ErrorContains(t, owner.device.Close(), "freed with 1 open imports")
}

func TestRetriedUnimportBreaksTheContext(t *testing.T) {
	r := newRig(t, sim.Config{})
	mapped := r.mapped(r.export(r.alloc(64)))
	r.Controls.Fail(sim.Fault{Call: sim.CallUnimport})
	assert.ErrorIs(t, r.d.Unimport(mapped), sim.ErrInjected)
	assert.Zero(t, r.Counters().Imports)
	assert.Error(t, r.d.Unimport(mapped))
	assert.ErrorContains(t, r.s.Sync(), "unimported twice")
}

func TestUnimportBeforeQueuedWorkBreaksTheContext(t *testing.T) {
	r := newRig(t, sim.Config{})
	ptr := r.alloc(64)
	mapped, release := r.mapped(r.export(ptr)), r.Hold(r.stream)
	r.must(r.s.Copy(ptr, mapped+32, driver.Bytes(32)))
	go func() {
		defer release()
		assert.Eventually(t, func() bool { return r.Count(sim.CallUnimport) == 1 }, time.Minute, time.Millisecond)
	}()
	assert.ErrorContains(t, r.d.Unimport(mapped), "released before the work ran")
}

func TestHiddenGPU(t *testing.T) {
	m := sim.New(sim.Config{})
	a, b, c := openRig(t, m, 0), openRig(t, m, 1), openRig(t, m, 2)
	a.Hide(1)
	h := b.export(b.alloc(8))
	assert.ErrorContains(t, errorOf(a.d.Import(h)), "GPU 1, which is hidden")
	c.mapped(h)
	a.must(a.d.Unimport(a.mapped(c.export(c.alloc(8)))))
}

func TestUnexportableMemory(t *testing.T) {
	r := newRig(t, sim.Config{})
	ptr, err := r.AllocUnexportable(16)
	r.must(err)
	r.write(ptr, all(3, 16))
	assert.Equal(t, all(3, 16), r.read(ptr, 16))
	a, err := r.d.Lookup(ptr)
	r.must(err)
	assert.False(t, a.Exportable)
	assert.ErrorContains(t, errorOf(r.d.Export(ptr)), "pool")
	r.must(r.d.Free(ptr))
}

// refusesDamage checks that h stops working when any byte of it changes.
func (r *rig) refusesDamage(h *driver.Handle) {
	for i := range h {
		for _, flip := range []byte{0x01, 0x10, 0x80} {
			damaged := *h
			damaged[i] ^= flip
			assert.Error(r.TB, errorOf(r.d.Import(&damaged)), "byte %d ^ %#x", i, flip)
		}
	}
	assert.Error(r.TB, errorOf(r.d.Import(nil)))
}

func TestDamagedHandle(t *testing.T) {
	r := newRig(t, sim.Config{})
	r.refusesDamage(r.export(r.alloc(100)))
}

const sharedBytes = 100_000

// TestIPCBetweenProcesses owns the memory. It and its child take turns, a line at a time.
func TestIPCBetweenProcesses(t *testing.T) {
	if h := os.Getenv("GPUCOMM_TEST_SIM_HANDLE"); h != "" {
		importInChild(t, h)
		return
	}
	r := openRig(t, sim.New(sim.Config{}), 1)
	r.must(r.d.Free(r.alloc(5000))) // moves the next away from the start of its file
	ptr := r.holding(all(1, sharedBytes))

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	child := exec.CommandContext(ctx, os.Args[0], "-test.run=^TestIPCBetweenProcesses$")
	child.Env = append(os.Environ(), "GPUCOMM_TEST_SIM_HANDLE="+hex.EncodeToString(r.export(ptr)[:]), "GORACE=atexit_sleep_ms=0")
	child.Stderr = os.Stderr
	input, err := child.StdinPipe()
	r.must(err)
	pipe, err := child.StdoutPipe()
	r.must(err, child.Start())
	output := bufio.NewReader(pipe)
	uuid, _ := output.ReadString('\n')
	assert.Equal(t, fmt.Sprintf("%x\n", r.d.Info().UUID), uuid)

	assert.Equal(t, all(2, sharedBytes), r.read(ptr, sharedBytes))
	assert.ErrorContains(t, r.d.Free(ptr), "freed with 1 open imports")
	_, held := slabs(t)
	r.must(input.Close())

	rest, _ := output.ReadString(0)
	require.NoError(t, child.Wait(), rest)
	_, left := slabs(t)
	assert.GreaterOrEqual(t, held-left, sharedBytes, "the last Unimport returns the pages")
}

func importInChild(t *testing.T, text string) {
	var h driver.Handle
	r := openRig(t, sim.New(sim.Config{}), 1)
	r.must(errorOf(hex.Decode(h[:], []byte(text))))
	r.refusesDamage(&h)
	ptr := r.mapped(&h)
	require.Equal(t, all(1, sharedBytes), r.read(ptr, sharedBytes))
	assert.ErrorContains(t, r.s.Move(view(ptr), view(ptr), sharedBytes+1), "out of bounds")
	r.write(ptr, all(2, sharedBytes))
	fmt.Printf("%x\n", r.d.Info().UUID)

	_, _ = os.Stdin.Read(make([]byte, 1)) // until the owner has freed it
	assert.Equal(t, all(2, sharedBytes), r.read(ptr, sharedBytes))
	assert.ErrorContains(t, errorOf(r.d.Import(&h)), "freed")
	r.must(r.d.Unimport(ptr))
}
