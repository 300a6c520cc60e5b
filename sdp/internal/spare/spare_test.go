package spare

import (
	"fmt"
	"io"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// inBubble runs a test in virtual time, with a close that only records its descriptors.
func inBubble(t *testing.T, test func(t *testing.T, closeSocket func(int), closed chan int)) {
	synctest.Test(t, func(t *testing.T) {
		closed := make(chan int, 8)
		test(t, func(fd int) { closed <- fd }, closed)
		time.Sleep(2 * lifetime)
		assert.Empty(t, closed, "a socket was closed twice, or after it was taken")
	})
}

func TestOneSocketIsKeptForAMoment(t *testing.T) {
	inBubble(t, func(t *testing.T, closeSocket func(int), closed chan int) {
		start := time.Now()
		Keep(3, closeSocket)
		Keep(4, closeSocket)
		assert.Equal(t, 4, <-closed)
		fd, ok := Take()
		assert.True(t, ok)
		assert.Equal(t, 3, fd)
		_, ok = Take()
		assert.False(t, ok)

		Keep(5, closeSocket)
		assert.Equal(t, 5, <-closed)
		assert.Equal(t, lifetime, time.Since(start))
	})
}

func TestRetryGivesUpTheSpareAndTriesOnceMore(t *testing.T) {
	inBubble(t, func(t *testing.T, closeSocket func(int), closed chan int) {
		for _, failure := range []error{syscall.EMFILE, fmt.Errorf("wrapped: %w", syscall.ENFILE)} {
			tries := 0
			assert.Equal(t, failure, Retry(func() error {
				assert.Len(t, closed, tries, "the spare must be closed before the second try")
				tries++
				Keep(tries, closeSocket)
				return failure
			}))
			assert.Len(t, closed, 2, "the second try must not keep a spare")
			assert.Equal(t, []int{2, 1, 2}, []int{tries, <-closed, <-closed})
		}
		for _, result := range []error{nil, io.EOF} {
			tries := 0
			assert.Equal(t, result, Retry(func() error { tries++; return result }))
			assert.Equal(t, 1, tries)
		}
	})
}
