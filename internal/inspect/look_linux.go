package inspect

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// patience bounds the look at one process. Nothing that we ask needs the process to run, but
	// the kernel holds up a look at its descriptors while it is in exec, which it can make last.
	patience = 10 * time.Second
	// atOnce is how many processes are looked at together, so that a few such don't add up.
	atOnce = 16
)

// One returns what a process shows.
func One(pid int) (Process, error) {
	rows := newRowBudget()
	t, err := within(patience, pid, rows.openTable)
	if err != nil {
		return Process{}, err
	}
	tables := []*table{t}
	defer func() { closeAll(tables) }()
	if !pairUp(tables) {
		others, _, _ := openAll(rows, t.PID) // Without them some queues are unknown, which is no failure.
		tables = append(tables, others...)
		pairUp(tables)
	}
	err = t.addSockets(socketCache{})
	return t.Process, err
}

// All returns what each process shows that the caller may look at. There is a problem for each that has
// a table which can't be read.
func All() (found []Process, problems []error, err error) {
	tables, problems, err := openAll(newRowBudget(), 0)
	defer closeAll(tables)
	pairUp(tables)
	sockets := socketCache{}
	for _, t := range tables {
		if err := t.addSockets(sockets); err == nil {
			found = append(found, t.Process)
		} else if !errors.Is(err, errNoProcess) {
			problems = append(problems, err)
		}
	}
	return found, problems, err
}

// openAll returns the tables in the order of their processes' ids, but for that of one process.
func openAll(rows *rowBudget, except int) (tables []*table, problems []error, err error) {
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return nil, nil, err
	}
	var (
		mu      sync.Mutex
		looking sync.WaitGroup
		turns   = make(chan struct{}, atOnce)
	)
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil || pid == except {
			continue
		}
		turns <- struct{}{}
		looking.Go(func() {
			t, err := within(patience, pid, rows.openTable)
			<-turns
			mu.Lock()
			defer mu.Unlock()
			if err == nil {
				tables = append(tables, t)
			} else if !errors.Is(err, ErrNoTable) && !errors.Is(err, errNoProcess) && !errors.Is(err, errNotOurs) {
				problems = append(problems, err)
			}
		})
	}
	looking.Wait()
	slices.SortFunc(tables, func(a, b *table) int { return a.PID - b.PID })
	return tables, problems, nil
}

var (
	errNoProcess = errors.New("there is no such process")
	errNotOurs   = errors.New("permission denied: only its own user and root may look, and only root if it has gained capabilities or changed its user")
)

// within calls open, and gives up on it after the limit. Its errors name the process.
func within(limit time.Duration, pid int, open func(pid int) (*table, error)) (*table, error) {
	type result struct {
		table *table
		err   error
	}
	done := make(chan result, 1)
	go func() {
		t, err := open(pid)
		done <- result{t, err}
	}()
	select {
	case r := <-done:
		return r.table, aboutProcess(pid, r.err)
	case <-time.After(limit):
		return nil, aboutProcess(pid, fmt.Errorf("the kernel has not shown its descriptors after %v", limit))
	}
}

func aboutProcess(pid int, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, fs.ErrPermission):
		err = errNotOurs
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ESRCH):
		err = errNoProcess
	}
	return fmt.Errorf("process %d: %w", pid, err)
}

func closeAll(tables []*table) {
	for _, t := range tables {
		t.close()
	}
}
