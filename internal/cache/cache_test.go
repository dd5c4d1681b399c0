package cache

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestEveryWayOfWritingCopiesExactly(t *testing.T) {
	source := make([]byte, 4*streamFrom)
	_, _ = rand.NewChaCha8([32]byte{1}).Read(source)
	rapid.Check(t, func(t *rapid.T) {
		w := &Writer{streaming: rapid.Bool().Draw(t, "streaming"), calls: rapid.UintRange(trialAt-2, trialAt+1).Draw(t, "calls")}
		to, from := rapid.IntRange(0, 2*line).Draw(t, "to"), rapid.IntRange(0, 2*line).Draw(t, "from")
		n := streamFrom + rapid.IntRange(-2, streamFrom).Draw(t, "n")
		got := bytes.Repeat([]byte{0xa5}, len(source))
		want := bytes.Clone(got)
		copy(want[to:], source[from:from+n])
		switch dst, src := unsafe.Pointer(&got[to]), unsafe.Pointer(&source[from]); rapid.IntRange(0, 3).Draw(t, "way") {
		case 0:
			w.Fill(dst, n, func(p unsafe.Pointer) { Move(p, src, n) })
		case 1:
			w.Move(dst, src, n)
		case 2:
			cut := rapid.IntRange(0, 3*line).Draw(t, "first row")
			w.FillRows(dst, n, func(p unsafe.Pointer, move Mover) {
				move(p, src, cut)
				move(unsafe.Add(p, cut), unsafe.Add(src, cut), n-cut)
			})
		default:
			MovePart(dst, src, n, UncachedBytes-rapid.IntRange(0, 1).Draw(t, "cached"))
		}
		require.True(t, bytes.Equal(want, got))
	})
}

func ExampleWriter() {
	message, slot := []byte("to another core"), make([]byte, 15)
	var w Writer
	PrefetchWrite(unsafe.Pointer(&slot[0]), len(slot))
	w.Move(unsafe.Pointer(&slot[0]), unsafe.Pointer(&message[0]), len(message))
	fmt.Println(string(slot))
	// Output: to another core
}

func TestWantedAsksForJustEnoughCopiesToHaveATrial(t *testing.T) {
	if !canStream {
		t.Skip("this build has one way of writing")
	}
	var w Writer
	copies := 0
	for range trialEvery {
		if w.Wanted() {
			copies++
			w.calls++ // as a copy does
		}
	}
	require.Equal(t, 4, copies)
	require.EqualValues(t, trialAt+1, w.calls, "the last two were timed")
	w.streaming = true
	require.True(t, w.Wanted())
}

func TestOneTrialAloneChangesNothing(t *testing.T) {
	var w Writer
	for i, step := range []struct{ verdict, streaming bool }{{true, false}, {false, false}, {true, false}, {true, true}, {false, true}, {false, false}} {
		w.judge(step.verdict)
		require.Equal(t, step.streaming, w.streaming, i)
	}
}
