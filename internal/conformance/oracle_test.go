package conformance

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpucomm/gpucomm/comm"
)

func onThreeRanks(t *testing.T, f func(context.Context, *comm.Comm) error) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	require.NoError(t, comm.Run(ctx, 3, f))
}

func TestVerifySeesMissingAndStrayWrites(t *testing.T) {
	onThreeRanks(t, func(ctx context.Context, c *comm.Comm) error {
		for _, operation := range Operations {
			trial, err := Case{Operation: operation, Type: "int32", Count: 50, Root: 1, Even: true, Strided: true}.Prepare(ctx, c)
			if err != nil {
				return err
			}
			if _, writes := trial.Uses(1); writes && (operation != "Broadcast" || c.Rank() != 1) {
				assert.Error(t, trial.Verify(), "%s has not run", operation)
			}
			if err := trial.Run(ctx); err != nil {
				return err
			}
			assert.NoError(t, trial.Verify(), operation)
			for _, a := range trial.arrays {
				for _, at := range []int{0, a.start, a.start + a.width, a.whole.Len() - 1} {
					a.whole.Host()[at] ^= 1
					assert.Error(t, trial.Verify(), "byte %d after %s", at, operation)
					a.whole.Host()[at] ^= 1
				}
			}
		}
		return nil
	})
}

func TestPreparedTrialRunsSeveralTimesOnNewInputs(t *testing.T) {
	onThreeRanks(t, func(ctx context.Context, c *comm.Comm) error {
		trial, err := Case{Operation: "Broadcast", Count: 50, Root: 2, Prepared: true, MixedVerbs: true}.Prepare(ctx, c)
		if err != nil {
			return err
		}
		assert.Len(t, trial.prepared, 3)
		assert.Equal(t, []comm.Op{trial.prepared[1][0].Op()}, trial.Ops(1))
		assert.Equal(t, Verb(c.Rank()), trial.Verb)
		firstInput := trial.values(0, 0, trial.Count)
		wrongResult, err := trial.RunAndVerify(ctx)
		assert.NotEqual(t, firstInput, trial.values(0, 0, trial.Count))
		rows := c.Stats().Operations
		index := slices.IndexFunc(rows, func(row comm.OperationStats) bool { return row.Operation == "Broadcast" })
		assert.True(t, index >= 0 && rows[index].Calls == preparedRunCount, "%+v", rows)
		return errors.Join(wrongResult, err, trial.Free())
	})
}

func TestDrawPreparesEveryOperationThatCanBe(t *testing.T) {
	rng, prepared := rand.New(rand.NewPCG(1, 2)), map[string]bool{}
	for range 2000 {
		k := Draw(rng, 3, 100)
		prepared[k.Operation] = prepared[k.Operation] || k.Prepared
	}
	for _, operation := range Operations {
		assert.Equal(t, operation != "RecvUpTo", prepared[operation], operation)
	}
}

func TestPrepareNamesWhatIsUnknown(t *testing.T) {
	onThreeRanks(t, func(ctx context.Context, c *comm.Comm) error {
		for want, k := range map[string]Case{
			`operation "Spread"`: {Operation: "Spread"},
			`type "float128"`:    {Operation: "Scan", Type: "float128"},
			`operator "Xor"`:     {Operation: "Scan", Operator: "Xor"},
		} {
			_, err := k.Prepare(ctx, c)
			assert.ErrorContains(t, err, want)
		}
		return nil
	})
}
