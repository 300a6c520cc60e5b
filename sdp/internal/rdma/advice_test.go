package rdma

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAdviceNamesWhatConstrainsTheBudget(t *testing.T) {
	const page = 4 << 10
	assert.Equal(t, "raise the locked-memory limit (ulimit -l)", budgetAdvice(0, 16<<10, page))
	assert.Equal(t, "raise SDP_MAX_PINNED", budgetAdvice(0, math.MaxUint64, page))
	assert.Equal(t, "raise SDP_MAX_PINNED", budgetAdvice(1<<20, 8<<20, page))
	assert.Contains(t, budgetAdvice(16<<10, 16<<10, page), "raise both")
}
