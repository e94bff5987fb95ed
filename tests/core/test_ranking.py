"""Ranking tools. The queries and their right answers are model-labelled."""

import pytest

from effectagent.domain import ToolSpec
from effectagent.features.tool_search import rank

CATALOG = """
shop reimburse | Give a customer their money back | order_id amount
shop list_customers | List the customers of the shop | limit
shop get_customer | Get one customer by id | customer_id
shop chargeCard | Take money from a customer's card | amount currency
shop cancel_subscription | End a subscription at once | subscription_id
shop createInvoice | Draft an invoice | customer_id due_date
shop track | Say where a parcel is | shipment_number carrier
github create_issue | Create a new issue in a repository | title body labels
github list_issues | List issues in a repository | state
github add_issue_comment | Add a comment to an existing issue | body
github mergePullRequest | Merge a pull request | number
github list_pull_requests | List pull requests | state
github search_repositories | Search for repositories | query
github fork_repository | Fork a repository to your account | organization
github delete_branch | Delete a branch | name
jira create_issue | Create an issue | project summary
slack post-message | Post a message to a channel | channel text
slack add-reaction | React to a message with an emoji | timestamp
files create_directory | Create a directory | path
files read_text_file | Read a file as text | path
files move_file | Move or rename files | source destination
calendar scheduleEvent | Put an event in the calendar | start attendees
clock convert | Convert a time | from_timezone to_timezone
ops getHTTPStatus | | host
ops 查询天气 | 查询某个城市的天气预报 | city
"""
TOOLS = [
    ToolSpec(
        "mcp__{}__{}".format(*name.split()),
        description,
        {"properties": {key: {"type": "string"} for key in parameters.split()}},
    )
    for name, description, parameters in (line.split("|") for line in CATALOG.strip().splitlines())
]


def names(query, tools=TOOLS):
    return [tool.name.removeprefix("mcp__") for tool in rank(query, tools)]


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("give money back to a customer", "shop__reimburse"),
        # Word forms, short forms and slips.
        ("reimbursement", "shop__reimburse"),
        ("cancelling subscriptions", "shop__cancel_subscription"),
        ("commenting on issues", "github__add_issue_comment"),
        ("fork a repo", "github__fork_repository"),
        ("cancel the subscritpion", "shop__cancel_subscription"),
        # Names, in each style.
        ("merge pull request", "github__mergePullRequest"),
        ("merge_pull_request", "github__mergePullRequest"),
        ("listPullRequests", "github__list_pull_requests"),
        ("http status", "ops__getHTTPStatus"),
        ("mcp__github__list_issues", "github__list_issues"),
        ("the `get_customer` tool", "shop__get_customer"),
        ("create an issue in Jira", "jira__create_issue"),
        ("open a GitHub ticket", "github__create_issue"),
        # Parameters.
        ("which carrier has the shipment", "shop__track"),
        ("time zones", "clock__convert"),
        ("invite attendees", "calendar__scheduleEvent"),
        # Other words for the same thing.
        ("refund an order", "shop__reimburse"),
        ("make a new folder", "files__create_directory"),
        ("remove a branch", "github__delete_branch"),
        ("send a message on slack", "slack__post-message"),
        ("book a meeting", "calendar__scheduleEvent"),
        ("北京的天气", "ops__查询天气"),
    ],
)
def test_the_right_tool_is_first(query, best):
    assert names(query)[0] == best


@pytest.mark.parametrize("query", ["", "  ", "the of a", "zebra", "(*", "\ud800"])
def test_a_query_that_says_nothing_of_any_tool_finds_none(query):
    assert names(query) == []
    assert names(query, []) == []


def test_a_server_is_found_by_its_name_and_ties_keep_their_order():
    assert names("slack") == ["slack__post-message", "slack__add-reaction"]


def test_nested_parameters_and_choices_count():
    schema = {"properties": {"to": {"items": {"anyOf": [{"enum": ["webp", 3]}]}}}}
    assert names("as WebP", [*TOOLS, ToolSpec("export", "", schema)]) == ["export"]
