package settings

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// maxRules bounds what a dial pays for the search, which is linear.
const maxRules = 10000

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// parseRules reads rules that are separated by semicolons or line ends. A rule's place is its line
// if the text is a file's, and otherwise its number.
func parseRules(text string, isFile bool) (Rules, error) {
	var rules Rules
	number := 0
	for line := range strings.Lines(lineEnds.Replace(text)) {
		number++
		line, _, _ = strings.Cut(line, "#")
		for written := range strings.SplitSeq(line, ";") {
			if written = strings.TrimFunc(written, isPadding); written == "" {
				continue
			}
			if len(rules) == maxRules {
				return nil, fmt.Errorf("it has more than %d rules", maxRules)
			}
			rule, err := parseRule(strings.FieldsFunc(strings.ToLower(written), isPadding))
			if rule.place = fmt.Sprint("rule ", len(rules)+1); isFile {
				rule.place = fmt.Sprint("line ", number)
			}
			if err != nil && isFile && gainedPrivileges() { // Whoever named the file may have no right to read it.
				return nil, fmt.Errorf("%s is not a rule, and a program that has gained privileges does not quote it: run sdpctl doctor", rule.place)
			} else if err != nil {
				return nil, fmt.Errorf("%s, %s: %w", rule.place, quote(written), err)
			}
			rules = append(rules, rule)
		}
	}
	return rules, nil
}

// quote makes text safe for a terminal, and short enough for one.
func quote(text string) string {
	const longest = 200 // characters
	quoted := fmt.Sprintf("%.*q", longest, text)
	if quoted != fmt.Sprintf("%.*q", longest+1, text) {
		quoted += "..."
	}
	return quoted
}

func expected(what, found string) error {
	return fmt.Errorf("expected %s, not %s", what, quote(strings.TrimSpace(found)))
}

var roleNames = map[string]Role{"dial": Dial, "listen": Listen, "any": Dial | Listen}

var errRuleShape = errors.New(`expected a role, an address and transports, such as "dial 10.1.0.0/16 rdma" or "any *:22 tcp"`)

// parseRule takes a rule's words, of which there is at least one.
func parseRule(words []string) (r Rule, err error) {
	r.text = strings.Join(words, " ")
	if r.roles = roleNames[words[0]]; r.roles == 0 {
		return r, expected("the role dial, listen or any", words[0])
	}
	if len(words) < 3 {
		return r, errRuleShape
	}
	// The address may have spaces in it, so it ends where the names begin.
	end := 2 + slices.IndexFunc(words[2:], func(word string) bool {
		return unicode.IsLetter(rune(word[0])) && !strings.Contains(word, ":")
	})
	if end < 2 {
		return r, errRuleShape
	}
	host, ports := splitTarget(strings.Join(words[1:end], " "))
	if r.prefix, err = parsePrefix(host); err != nil {
		return r, err
	}
	if r.ports, err = parsePorts(ports); err != nil {
		return r, err
	}
	r.Transports, err = parseRuleTransports(strings.Join(words[end:], " "))
	return r, err
}

// splitTarget splits a rule's address from its ports, which are "*" if it has none. Unlike
// net.SplitHostPort, it allows for a prefix's length and for an IPv6 address without brackets.
func splitTarget(target string) (host, ports string) {
	colon := strings.LastIndex(target, ":")
	if colon < 0 || strings.Contains(target[colon:], "]") {
		return target, "*"
	}
	host = target[:colon]
	if strings.Contains(host, ":") && !strings.ContainsAny(host, "]/") {
		return target, "*" // The colon is part of an IPv6 address.
	}
	return host, target[colon+1:]
}

func parsePrefix(host string) (netip.Prefix, error) {
	bare := strings.TrimSpace(host)
	if bare == "*" || bare == "" {
		return netip.Prefix{}, nil
	}
	if inside, ok := strings.CutPrefix(bare, "["); ok && strings.Contains(inside, "]") {
		bare = strings.Replace(inside, "]", " ", 1) // The length may be inside the brackets, or after them.
	}
	address, length, hasLength := strings.Cut(bare, "/")
	ip, err := netip.ParseAddr(strings.TrimSpace(address))
	if err != nil {
		return netip.Prefix{}, expected(`"*", an IP address or a prefix, such as "10.1.0.0/16", "10.1.0.7:443" or "[fd00::/64]:443"`, host)
	} else if ip.Zone() != "" {
		return netip.Prefix{}, expected("an address without a zone, which matches on every interface", host)
	}
	bits := ip.BitLen()
	if hasLength {
		n, err := strconv.ParseUint(strings.TrimSpace(length), 10, 8)
		if err != nil || int(n) > bits {
			return netip.Prefix{}, expected(fmt.Sprint("a prefix length from 0 to ", bits), length)
		}
		bits = int(n)
	}
	const mappedBits = 96 // of ::ffff:0:0/96, which holds the IPv4 addresses
	if ip.Is4In6() {
		if ip, bits = ip.Unmap(), bits-mappedBits; bits < 0 {
			return netip.Prefix{}, expected("a prefix length from 96 to 128 for an IPv4-mapped address", length)
		}
	}
	return ip.Prefix(bits)
}

func parsePorts(text string) (portRange, error) {
	if strings.TrimSpace(text) == "*" {
		return allPorts, nil
	}
	from, to, isRange := strings.Cut(text, "-")
	if !isRange {
		to = from
	}
	first, firstErr := strconv.ParseUint(strings.TrimSpace(from), 10, 16)
	last, lastErr := strconv.ParseUint(strings.TrimSpace(to), 10, 16)
	if firstErr != nil || lastErr != nil || first > last || last == 0 {
		return portRange{}, expected(`a port from 1 to 65535, a range such as "8000-8099", or "*"`, text)
	}
	ports := portRange{uint16(first), uint16(last)}
	if ports != allPorts {
		ports.first = max(ports.first, 1) // "0-1023" is not meant for listeners that ask for any port.
	}
	return ports, nil
}

func parseRuleTransports(text string) (TransportSet, error) {
	if isDefault(text) {
		return 0, nil
	}
	var s Settings
	if !s.setTransports(text) {
		return 0, expected(`"all", "default" or a list of shm, rdma, rsocket and tcp`, text)
	}
	return s.Transports, nil
}
