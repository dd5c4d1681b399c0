package sim_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/device/driver"
	"github.com/gpucomm/gpucomm/device/drivertest"
	"github.com/gpucomm/gpucomm/device/sim"
)

// Package drivertest's own test covers the default configuration.
func TestConformanceOnOneQueue(t *testing.T) {
	runConformance(t, sim.Config{OneQueue: true, QueueDepth: 8, MaxDelay: sim.NoDelay})
}

func TestConformanceWithoutStreamMemOps(t *testing.T) {
	runConformance(t, sim.Config{NoStreamMemOps: true})
}

func runConformance(t *testing.T, config sim.Config) {
	m := sim.New(config)
	drivertest.Run(t, func() (driver.Device, error) {
		d, err := m.Open(0)
		if err != nil {
			return nil, err
		}
		return d.Driver(), nil
	})
}

func TestIdentity(t *testing.T) {
	m := sim.New(sim.Config{GPUs: 3})
	a, b, c := openRig(t, m, 2).d.Info(), openRig(t, m, 2).d.Info(), openRig(t, m, 1).d.Info()
	assert.Equal(t, a.UUID, b.UUID)
	assert.NotEqual(t, a.UUID, c.UUID)
	assert.Equal(t, a.UUID, openRig(t, sim.New(sim.Config{Seed: 5}), 2).d.Info().UUID)
	assert.NotEqual(t, a.Context, b.Context)
	assert.True(t, a.Isolated)

	assert.ErrorContains(t, errorOf(m.Open(3)), "no GPU 3: the machine has 0 to 2")
	assert.ErrorContains(t, errorOf(m.Open(-1)), "no GPU -1")
	assert.ErrorContains(t, errorOf(sim.New(sim.Config{QueueDepth: -1}).Open(0)), "QueueDepth:-1")
}

func TestFromEnv(t *testing.T) {
	set := func(gpus, seed, delay, oneQueue string) {
		t.Setenv("GPUCOMM_SIM_GPUS", gpus)
		t.Setenv("GPUCOMM_SIM_SEED", seed)
		t.Setenv("GPUCOMM_SIM_DELAY", delay)
		t.Setenv("GPUCOMM_SIM_ONE_QUEUE", oneQueue)
	}
	for typed, want := range map[[4]string]sim.Config{
		{}:                            {GPUs: 8, MaxDelay: 20 * time.Microsecond},
		{" 3 ", "7", "2 MS", "Yes"}:   {GPUs: 3, Seed: 7, MaxDelay: 2 * time.Millisecond, OneQueue: true},
		{"1", "0", "0", "off"}:        {GPUs: 1, MaxDelay: sim.NoDelay},
		{"64", "", "50µs", " TRUE\n"}: {GPUs: 64, MaxDelay: 50 * time.Microsecond, OneQueue: true},
	} {
		set(typed[0], typed[1], typed[2], typed[3])
		m, err := sim.FromEnv()
		require.NoError(t, err)
		assert.Equal(t, sim.New(want), m)
		assert.Equal(t, want.GPUs, m.GPUs())
	}
	for typed, want := range map[[4]string]string{
		{"0"}:                 `GPUCOMM_SIM_GPUS is "0": want a count`,
		{"99999999999"}:       "GPUCOMM_SIM_GPUS",
		{"", "-1"}:            "GPUCOMM_SIM_SEED",
		{"", "", "5"}:         "GPUCOMM_SIM_DELAY",
		{"", "", "-1ms"}:      "GPUCOMM_SIM_DELAY",
		{"", "", "", "maybe"}: "want yes or no",
	} {
		set(typed[0], typed[1], typed[2], typed[3])
		assert.ErrorContains(t, errorOf(sim.FromEnv()), want)
	}
}
