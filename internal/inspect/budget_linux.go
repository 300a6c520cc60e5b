package inspect

import (
	"fmt"
	"sync"

	"github.com/sdpnet/sdpnet/internal/conntable"
)

// rowsPerUser bounds the memory that one user's processes can make a look take. Root's look would
// otherwise hold as many full tables as a user cares to start processes.
const rowsPerUser = 4 * conntable.MaxRows

// A rowBudget counts the rows that one look has read. Each user has a share, so that none can crowd out another.
type rowBudget struct {
	mu    sync.Mutex
	taken map[string]int64 // by user id
}

func newRowBudget() *rowBudget { return &rowBudget{taken: map[string]int64{}} }

// take counts a table that has the size in bytes.
func (b *rowBudget) take(user string, size int64) error {
	rows := min((size-conntable.HeaderSize)/conntable.RowSize, conntable.MaxRows)
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.taken[user]+rows > rowsPerUser {
		return fmt.Errorf("the tables of user %s have more than %d rows in all: give this process's id to list it", user, rowsPerUser)
	}
	b.taken[user] += max(rows, 0)
	return nil
}
