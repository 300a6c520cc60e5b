package rdma

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/fake/faketest"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/mem"
)

func TestABufferCacheAsksTheManagerOnceForEachPool(t *testing.T) {
	client := mem.NewManager(1<<20, time.Hour, &faketest.Account{}).NewClient(nil)
	cache := bufferCache{mem: &client, share: mem.RecvGrowth}
	first, second := cache.pool(1), cache.pool(2)
	require.NotSame(t, first, second)
	cache.mem = nil
	require.Same(t, first, cache.pool(1))
	require.Same(t, second, cache.pool(2))
}
