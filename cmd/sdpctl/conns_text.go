package main

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sdpnet/sdpnet/internal/inspect"
)

func (r connsReport) printText(out *output) {
	if r.watching {
		out.printf("--- %s\n", r.Time.Format(time.TimeOnly))
	}
	for _, p := range r.Processes {
		out.printf("Process %d (%s), with %s pinned\n\n", p.PID, p.Command, formatSize(p.PinnedBytes))
		printListeners(out, p.Listeners)
		r.printConns(out, p.Conns)
		if n := p.Totals.Unlisted; n > 0 {
			out.printf("Listeners and connections that have been left out, for want of a descriptor, memory or room in the table: %d\n\n", n)
		}
	}
	switch {
	case r.Processes != nil && len(r.Processes) == 0:
		out.printf("No listener or connection is shown. Only root sees other users' programs, and SDP_INSPECT=off hides a program.\n")
	case len(r.Summary) == 0:
		out.printf("No connections.\n")
	default:
		rows := [][]string{slices.Concat([]string{"TRANSPORT", "REASON", "CONNECTIONS", "READ", "WRITTEN"}, r.rateHeadings())}
		for _, g := range r.Summary {
			cells := []string{g.Transport, cmp.Or(g.Reason, "-"), strconv.Itoa(g.Connections), ifKnown(g.BytesRead, formatSize), ifKnown(g.BytesWritten, formatSize)}
			rows = append(rows, append(cells, r.rateCells(g.Rates)...))
		}
		out.table(rows)
	}
}

func printListeners(out *output, listeners []inspect.Listener) {
	if len(listeners) == 0 {
		return
	}
	rows := [][]string{{"LISTENER", "SERVES", "LACKS"}}
	for _, l := range listeners {
		address, serves := l.Address.String(), cmp.Or(strings.Join(l.Transports, ","), "-")
		if len(l.Lacks) == 0 {
			rows = append(rows, []string{address, serves, "-"})
		}
		// The two RDMA transports are usually missing for one reason, which is said once.
		byReason := map[string][]string{}
		for _, transport := range slices.Sorted(maps.Keys(l.Lacks)) {
			byReason[l.Lacks[transport]] = append(byReason[l.Lacks[transport]], transport)
		}
		for _, transports := range slices.SortedFunc(maps.Values(byReason), slices.Compare) {
			rows = append(rows, []string{address, serves, strings.Join(transports, ",") + ": " + l.Lacks[transports[0]]})
			address, serves = "", ""
		}
	}
	out.table(rows)
	out.printf("\n")
}

func (r connsReport) printConns(out *output, conns []inspect.Conn) {
	if len(conns) == 0 {
		return
	}
	rows := [][]string{slices.Concat([]string{
		"LOCAL", "REMOTE", "STATE", "TRANSPORT", "REASON", "DEVICE", "READ", "WRITTEN", "RECV-Q", "SEND-Q", "PINNED", "STALLS", "MOVES",
	}, r.rateHeadings())}
	for _, c := range conns {
		pinned, stalls, moves := "-", "-", "-"
		if c.OriginalTransport != "tcp" {
			pinned, moves = formatSize(c.PinnedBytes), strconv.FormatUint(uint64(c.Moves), 10)
			stalls = strconv.FormatUint(c.CreditStalls, 10) + "/" + strconv.FormatUint(c.MemoryStalls, 10)
		}
		rows = append(rows, append([]string{
			c.Local.String(), c.Remote.String(), c.State, c.Transport, cmp.Or(c.Reason, "-"), cmp.Or(c.Device, "-"),
			ifKnown(c.BytesRead, formatSize), ifKnown(c.BytesWritten, formatSize),
			ifKnown(c.ReceiveQueue, formatSize), ifKnown(c.SendQueue, formatSize), pinned, stalls, moves,
		}, r.rateCells(c.Rates)...))
	}
	out.table(rows)
	out.printf("\n")
}

func (r connsReport) rateHeadings() []string {
	if !r.watching {
		return nil
	}
	return []string{"READ-RATE", "WRITE-RATE"}
}

func (r connsReport) rateCells(rates inspect.Rates) []string {
	if !r.watching {
		return nil
	}
	return []string{ifKnown(rates.Read, formatRate), ifKnown(rates.Write, formatRate)}
}

func ifKnown[T any](value *T, format func(T) string) string {
	if value == nil {
		return "-"
	}
	return format(*value)
}
