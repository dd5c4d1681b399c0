package p2p

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestTableKeepsEachKeyInOrder(t *testing.T) {
	type item struct{ node[int] }
	rapid.Check(t, func(t *rapid.T) {
		var items table[int]
		model := map[key][]*item{}
		// Enough steps to make the table grow twice.
		for _, step := range rapid.SliceOfN(rapid.IntRange(0, 399), 0, 900).Draw(t, "steps") {
			k := key{Address{Tag: uint32(step % 50)}, step / 50 % 2}
			if queue := model[k]; step >= 300 && len(queue) > 0 {
				i := step % len(queue)
				items.remove(&queue[i].node)
				model[k] = slices.Delete(queue, i, i+1)
			} else {
				added := new(item)
				items.add(&added.node, k, new(int))
				model[k] = append(queue, added)
			}
		}
		for k, queue := range model {
			for _, next := range queue {
				require.Same(t, next.item, items.findOldest(k))
				items.remove(&next.node)
			}
			require.Nil(t, items.findOldest(k))
		}
		require.Empty(t, items.listItems())
	})
}
