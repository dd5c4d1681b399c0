package wait

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// parkSleeper returns the channel of a sleeper that is parked in m, whose watcher is not started.
func parkSleeper(m *Multiplexer, events *EventCount) chan struct{} {
	wake := make(chan struct{}, 1)
	m.parked = append(m.parked, parkedSleeper{events, events.Arm(), wake})
	return wake
}

// A parked sleeper returns at each tick anyway, so a lost notification would only make it slow.
func TestMultiplexerWakesOnlyNotifiedSleepers(t *testing.T) {
	var shared, first, second EventCount
	m := NewMultiplexer(&shared)
	firstWake, secondWake := parkSleeper(m, &first), parkSleeper(m, &second)
	key := shared.Arm()
	NewMultiplexer(&shared).NotifyAll(&second)
	require.NotEqual(t, key, shared.Arm(), "the watcher was not notified")
	m.wakeSleepers(false)
	require.Equal(t, [2]int{0, 1}, [2]int{len(firstWake), len(secondWake)})
	m.wakeSleepers(true)
	require.Len(t, firstWake, 1)
}

func TestMultiplexerWatcherTimesOutAndExits(t *testing.T) {
	var shared, events EventCount
	m := NewMultiplexer(&shared)
	m.directCount.Store(maxDirectSleepers)
	go m.Sleep(&events, events.Arm())
	require.Eventually(t, func() bool {
		m.mu.Lock()
		defer m.mu.Unlock()
		return shared.word.Load() != 0 && !m.isWatching
	}, time.Minute, time.Millisecond)
}
