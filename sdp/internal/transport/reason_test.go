package transport

import (
	"errors"
	"fmt"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestReasonOfFindsTheFirstReasonInTheTree(t *testing.T) {
	silent := NewError(NoAnswer, "silent")
	for name, c := range map[string]struct {
		err  error
		want Reason
	}{
		"nil":            {nil, Other},
		"no reason":      {syscall.ECONNREFUSED, Other},
		"bare":           {silent, NoAnswer},
		"wrapped":        {fmt.Errorf("%w: %w", syscall.ETIMEDOUT, silent), NoAnswer},
		"around another": {&Error{Reason: Refused, Err: silent}, Refused},
		"before another": {errors.Join(NewError(NoMemory, "full"), silent), NoMemory},
		"only its text":  {errors.New(silent.Error()), Other},
	} {
		assert.Equal(t, c.want, ReasonOf(c.err), name)
	}
}

func TestAReasonChangesNeitherTheTextNorTheCause(t *testing.T) {
	err := &Error{Reason: NoListener, Err: syscall.ECONNREFUSED}
	assert.EqualError(t, err, syscall.ECONNREFUSED.Error())
	assert.ErrorIs(t, err, syscall.ECONNREFUSED)
}

func TestOnlyABareRoutineErrorIsNotNotable(t *testing.T) {
	routine := &Error{Reason: NoListener, Routine: true, Err: errors.New("nobody is there")}
	assert.NoError(t, Notable(routine))
	assert.NoError(t, Notable(nil))
	for _, err := range []error{
		syscall.EMFILE, &Error{Reason: NoListener, Err: syscall.ECONNREFUSED}, fmt.Errorf("%w: %w", routine, syscall.EMFILE),
	} {
		assert.Equal(t, err, Notable(err))
	}
}

// Users see these as the keys of sdp.Stats.Fallbacks.
func TestReasonsKeepTheirNames(t *testing.T) {
	var names []string
	for r := Other; r <= NotApplicable; r++ {
		names = append(names, r.String())
	}
	assert.Equal(t, []string{
		"other", "no-listener", "no-rdma", "no-route", "no-answer", "no-memory", "wrong-device", "refused", "unproven", "no-route",
	}, names)
}
