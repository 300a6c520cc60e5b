package main

import (
	"flag"
	"net/netip"
	"slices"
	"strings"

	"github.com/sdpnet/sdpnet/verbs"
)

const doctorHelp = `Usage: sdpctl doctor [FLAG]...

Checks all that RDMA needs on this host, then connects to itself through each
port. It also warns of what would make RDMA slow or fragile. A failure comes
with the commands that mend it; doctor changes nothing.
Run it as your program runs: the same user, limits, container and SDP_ variables.

Exit status: 0 if RDMA works, even with warnings; 1 if not, or if there is too
little locked memory for more than a few connections.
`

type status string

const (
	statusOK   status = "ok"
	statusWarn status = "warn"
	statusFail status = "fail"
	statusSkip status = "skip" // an earlier failure left nothing to check
)

type check struct {
	Name   string   `json:"name"`
	Status status   `json:"status"`
	Detail string   `json:"detail"`
	Fix    []string `json:"fix,omitempty"`
}

type doctorReport struct {
	OK     bool    `json:"ok"`
	Checks []check `json:"checks"`

	capacity uint64
}

// A doctor narrows the host's devices and ports down to those that work.
type doctor struct {
	host         host
	timeCommands func(netip.Addr) (commandTimes, error)

	devices []verbs.DeviceInfo
	ports   []devicePort

	capacity uint64 // how many idle connections the best device has room for
}

func defineDoctor(*flag.FlagSet) action {
	return func(out *output, args []string) error {
		if err := noArguments(args); err != nil {
			return err
		}
		r := diagnose()
		return out.finish(r, r.OK)
	}
}

func diagnose() doctorReport {
	d := doctor{host: thisHost, timeCommands: timeCommands}
	var r doctorReport
	// A step runs only if the steps that it needs have passed. One run then finds
	// every independent problem, and reports none that merely follows from another.
	step := func(name string, examine func() check, needs ...string) {
		c := check{Status: statusSkip}
		if !slices.ContainsFunc(r.Checks, func(c check) bool { return !c.passed() && slices.Contains(needs, c.Name) }) {
			c = examine()
		}
		c.Name = name
		r.Checks = append(r.Checks, c)
	}
	step("settings", checkSettings)
	step("build", checkBuild)
	step("libraries", checkLibraries, "build")
	step("version", d.checkVersion, "libraries")
	step("device", d.checkDevices, "build")
	step("permissions", d.checkPermissions, "libraries", "device")
	step("provider", d.checkProviders, "permissions")
	step("port", d.checkPorts, "provider")
	step("address", d.checkAddresses, "port")
	step("inline", d.checkInline, "address")
	step("iwarp", d.checkIWARP, "address")
	step("ibacm", d.checkIBACM, "address")
	step("bond", d.checkBonds, "address")
	step("memlock", func() check { return checkMemlock(readMemlock(), pinnedBudget()) }, "build")
	step("capacity", func() check { return d.checkCapacity(readMemlock(), pinnedBudget()) }, "settings", "address")
	step("commands", d.checkCommands, "address", "memlock")
	step("connection", d.checkConnections, "settings", "address", "memlock")
	r.OK, r.capacity = r.Checks[len(r.Checks)-1].passed(), d.capacity
	return r
}

func (c check) passed() bool { return c.Status == statusOK || c.Status == statusWarn }

func pass(detail string) check { return check{Status: statusOK, Detail: detail} }

func fail(detail string, fix ...string) check {
	return check{Status: statusFail, Detail: detail, Fix: fix}
}

func warn(detail string, fix ...string) check {
	return check{Status: statusWarn, Detail: detail, Fix: fix}
}

// checkEach tests each item, removes those that fail from the list, and combines the
// results. A failure is only a warning as long as some item passes.
func checkEach[T any](items *[]T, test func(T) check) check {
	sum := check{Status: statusOK}
	var kept []T
	var details []string
	for _, item := range *items {
		c := test(item)
		if c.passed() {
			kept = append(kept, item)
		}
		if c.Status != statusOK {
			sum.Status = statusWarn
		}
		details = appendNew(details, c.Detail)
		sum.Fix = appendNew(sum.Fix, c.Fix...)
	}
	if *items = kept; len(kept) == 0 {
		sum.Status = statusFail
	}
	sum.Detail = strings.Join(details, "; ")
	return sum
}

func appendNew(list []string, more ...string) []string {
	for _, s := range more {
		if !slices.Contains(list, s) {
			list = append(list, s)
		}
	}
	return list
}

// printChecks returns the names of those that failed.
func printChecks(out *output, checks []check) (failed []string) {
	var rows [][]string
	for _, c := range checks {
		label := string(c.Status)
		if c.Status == statusFail {
			label, failed = "FAIL", append(failed, c.Name)
		}
		rows = append(rows, []string{label, c.Name, c.Detail})
		for _, fix := range c.Fix {
			rows = append(rows, []string{"", "", "  " + fix})
		}
	}
	out.table(rows)
	return failed
}

func (r doctorReport) printText(out *output) {
	switch failed := printChecks(out, r.Checks); {
	case r.OK:
		out.printf("\nRDMA works.\n")
	case r.capacity > 0 && slices.Equal(failed, []string{"memlock"}):
		out.printf("\nRDMA has memory for only about %s, and the rest get TCP. Mend: memlock.\n", countIdle(r.capacity))
	default:
		out.printf("\nRDMA does not work. Mend: %s.\n", strings.Join(failed, ", "))
	}
}
